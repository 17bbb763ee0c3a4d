#pragma once

#include "comm/communicator.hpp"
#include "comm/host_group.hpp"
#include "core/device.hpp"
#include "core/phase_clock.hpp"
#include "kernels/backend.hpp"

namespace lockstep {

/// What a step runs on. All of it must outlive the optimizer.
struct StepContext {
  const HostGroup& world;
  Device& device;
  /// The stream that computes gradients and uses weights.
  Stream& stream;
  Communicator& communicator;
  OptimizerOps& ops;
  const WorkSizes& sizes;
};

}  // namespace lockstep
