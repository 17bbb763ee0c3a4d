#pragma once

#include <memory>
#include <string>

#include "core/device.hpp"
#include "kernels/model_ops.hpp"
#include "kernels/optimizer_ops.hpp"

namespace lockstep {

/// A device with its kernels: all that differs between one kind of hardware and another.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<OptimizerOps> optimizer_ops;
  std::unique_ptr<ModelOps> model_ops;
  /// The instruction set and libraries that the kernels use, for the record of a run.
  std::string kernels;
};

Backend make_cpu_backend(int threads);

}  // namespace lockstep
