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
  /// Of the matrices that Muon orthogonalizes together.
  Index matrix_batch_elements = Index{1} << 16;
  /// Of a micro-batch.
  Index micro_batch_tokens = 1024;
  /// The same, where it is known that memory allows it.
  Index most_micro_batch_tokens = micro_batch_tokens;
  /// How many logits exist at a time.
  Index logit_elements = Index{1} << 24;
  /// Steps between reference checks, which run at the host's speed whatever the device's.
  Index check_period = 500;
  /// What to leave free for the workspaces of a model's kernels.
  Index workspace_bytes = 0;
  /// And for each of a layer's attention scores in a 16-bit type. cuDNN's deterministic backward
  /// keeps all their gradients.
  Index bytes_per_score = 0;
  /// And for each element of its queries. Grouped heads keep keys' and values' gradients for each
  /// head, and a backward that adds in any order keeps sums in fp32.
  Index bytes_per_query_element = 0;
};

/// Large enough that launching a kernel takes a small part of the time that it runs.
constexpr WorkSizes gpu_work_sizes(bool deterministic_attention = true) {
  return {.bucket_elements = Index{1} << 24,
          .matrix_batch_elements = Index{1} << 23,
          .micro_batch_tokens = 16384,
          .most_micro_batch_tokens = 65536,
          .logit_elements = Index{1} << 30,
          .check_period = 10000,
          .workspace_bytes = Index{1} << 30,
          .bytes_per_score = deterministic_attention ? 2 : 0,
          .bytes_per_query_element = deterministic_attention ? 5 : 13};
}

/// A device with its kernels: all that differs between one kind of hardware and another.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<OptimizerOps> optimizer_ops;
  std::unique_ptr<ModelOps> model_ops;
  /// The instruction set and libraries that the kernels use, for the record of a run.
  std::string kernels;
  WorkSizes sizes{};
};

Backend make_cpu_backend(int threads, const KernelOptions& options = {});

}  // namespace lockstep
