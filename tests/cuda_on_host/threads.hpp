#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <list>
#include <source_location>
#include <span>
#include <string>

// Each thread of a block is a fiber. One warp runs as far ahead of the others as barriers allow.

// NOLINTBEGIN(readability-identifier-naming)
extern uint3 threadIdx;
extern uint3 blockIdx;
extern uint3 blockDim;
extern uint3 gridDim;
// NOLINTEND(readability-identifier-naming)

namespace lockstep::emulation {

/// What a block can ask for on sm_89 and sm_120, which have the least.
inline constexpr std::size_t kMostSharedBytes = 99 << 10;

struct Kernel {
  std::string name;
  const void* function;
  /// Of dynamic shared memory, until cudaFuncSetAttribute() allows more.
  std::size_t most_shared_bytes = 48 << 10;
  std::int64_t launches = 0;
  bool has_run = false;
};

std::list<Kernel>& kernels();
Kernel& register_kernel(const char* name, const void* function) noexcept;
/// If set, it is called whenever a grid has run.
inline void (*after_kernel)(const Kernel&) = nullptr;

/// Dies if one of these words of a kernel's arguments is an address that a GPU cannot reach.
void check_addresses(const Kernel& kernel, std::span<const std::uint64_t> words);
cudaError_t launch(const cudaLaunchConfig_t& config, Kernel& kernel, std::function<void()> body);

// For a kernel's threads. Those that meet must come from the same line.

void meet_block(std::source_location where);
/// Meets the whole warp, and returns the value of the lane whose number differs by `lane_mask`.
std::uint64_t trade_in_warp(std::uint64_t value, int lane_mask, std::source_location where);

}  // namespace lockstep::emulation
