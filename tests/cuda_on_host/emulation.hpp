#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "core/index.hpp"

// The CUDA runtime, cuBLASLt and NCCL on the host, for tests: what they can see and set. It shows
// wrong arithmetic, indices, barriers and stream order, but not a GPU's rounding, fences or speed.
//
//   CUDA_VISIBLE_DEVICES     Some of the eight GPUs 0 to 7
//   LOCKSTEP_STREAM_ORDER    k: the kth oldest live stream runs as early as is legal, and all
//                            others as late. Odd values also run blocks and warps backwards. With
//                            -1, all work runs as it is queued
//   LOCKSTEP_EMULATED_BYTES  The memory of a GPU, 4 GiB by default
//   LOCKSTEP_RACES           See race_detector.hpp

namespace lockstep::emulation {

/// Calls that the host has made.
struct Counts {
  Index allocations = 0;
  /// Of any kind: for a stream, for an event, by freeing memory, or by a copy to pageable memory.
  Index waits = 0;
  /// Of the product's own kernels.
  Index launches = 0;
  Index matmuls = 0;
  Index sorts = 0;
  Index memsets = 0;
  Index memset_bytes = 0;
  Index fused_epilogues = 0;
  Index fused_attentions = 0;
  Index fused_attention_backwards = 0;
};

Counts& counts();

/// How much of the queued work is really done. Counting a large step needs less than all.
enum class Execution : std::uint8_t {
  everything,
  /// Matmuls and fused attention write zeros.
  own_kernels,
  nothing,
};
inline Execution execution = Execution::everything;

/// Ways in which NVIDIA's libraries can let a program down.
struct Faults {
  bool no_epilogues = false;
  /// The heuristic offers them, and the product then fails.
  bool refused_epilogues = false;
  bool wrong_epilogues = false;
  /// That epilogue comes with a kernel that has no clusters.
  bool old_bias_gradient_kernels = false;
  bool wrong_fused_attention = false;
  /// Every other backward is wrong.
  bool varying_fused_attention = false;
  /// As NCCL_VERSION() writes it, or 0 for that of the header.
  int nccl_version = 0;
  /// As under `srun --gpus-per-task=1`, where NCCL cannot open its peers' GPUs.
  bool confined_gpus = false;
};

Faults& faults();
/// While this holds, ncclCommAbort() blocks.
inline std::atomic<bool> abort_is_stuck = false;
/// It reports a network error from now on.
void break_newest_communicator();

/// Those that the program could launch, and has not run.
std::vector<std::string> idle_kernels();

/// For what would corrupt memory or hang on a GPU, and so has no status to return.
[[noreturn]] void die(const std::string& cause);

Index setting(const char* variable, Index fallback);
const char* text_setting(const char* variable, const char* fallback);
int stream_order();
/// The current GPU's number on its host.
int physical_gpu();
/// And among those that the process sees.
int current_ordinal();

}  // namespace lockstep::emulation
