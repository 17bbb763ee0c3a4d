#pragma once

#include <memory>
#include <string>

#include "core/device.hpp"
#include "kernels/model_ops.hpp"
#include "kernels/optimizer_ops.hpp"

namespace lockstep {

/// The sizes of work at which a back end reaches its speed. The defaults suit a CPU.
struct WorkSizes {
  Index bucket_elements = Index{1} << 20;
  Index pass_tokens = 1024;
  /// How many logits exist at a time.
  Index logit_elements = Index{1} << 24;
  /// Steps between reference checks, which run at the host's speed whatever the device's.
  Index check_period = 500;
  /// What to leave free for the workspaces of a model's kernels.
  Index workspace_bytes = 0;
  /// And for each of a layer's attention scores in a 16-bit pass. cuDNN's deterministic backward
  /// keeps all their gradients.
  Index bytes_per_score = 0;
};

/// Large enough that launching a kernel takes a small part of the time that it runs.
inline constexpr WorkSizes kGpuWorkSizes{.bucket_elements = Index{1} << 24,
                                         .pass_tokens = 16384,
                                         .logit_elements = Index{1} << 28,
                                         .check_period = 10000,
                                         .workspace_bytes = Index{1} << 30,
                                         .bytes_per_score = 2};

/// A device with its kernels: all that differs between one kind of hardware and another.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<OptimizerOps> optimizer_ops;
  std::unique_ptr<ModelOps> model_ops;
  /// The instruction set and libraries that the kernels use, for the record of a run.
  std::string kernels;
  WorkSizes sizes{};
};

Backend make_cpu_backend(int threads);

}  // namespace lockstep
