#pragma once

// Lets the host's compiler take CUDA source. It must come before any of CUDA's headers, which then
// define __global__ and __device__ away.

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)

// Blocks run one after the other, so they can take turns with one variable. Unlike `static`, this
// can also follow `extern`.
#define __shared__ thread_local
#define __launch_bounds__(...)

#include <cuda_runtime.h>

#include <array>
#include <cmath>
#include <cstring>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/threads.hpp"

inline void __syncthreads(std::source_location where = std::source_location::current()) {
  lockstep::emulation::meet_block(where);
}

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask,
                  std::source_location where = std::source_location::current()) {
  if (mask != ~0U) lockstep::emulation::die("only shuffles of whole warps are emulated");
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = lockstep::emulation::trade_in_warp(bits, lane_mask, where);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

namespace lockstep::emulation {

template <auto kKernel>
constexpr const char* name_of_kernel() noexcept {
  return __PRETTY_FUNCTION__;
}

/// Exists, from the program's start, for each kernel that some code could launch.
template <auto kKernel>
inline Kernel& registered =
    register_kernel(name_of_kernel<kKernel>(), reinterpret_cast<const void*>(kKernel));

template <class Argument>
void check_argument([[maybe_unused]] const Kernel& kernel, [[maybe_unused]] Argument argument) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&argument);
  if constexpr (requires { argument.bytes.fill({}); })
    argument.bytes.fill({});  // Data, with padding.
  std::array<std::uint64_t, sizeof argument / 8 + 1> words{};
  std::memcpy(words.data(), &argument, sizeof argument);
  check_addresses(kernel, words);
#endif
}

template <auto kKernel, class... Args>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, const Args&... args) {
  (check_argument(registered<kKernel>, args), ...);
  return launch(*config, registered<kKernel>, [=] { kKernel(args...); });
}

}  // namespace lockstep::emulation

#define cudaLaunchKernelEx(config, kernel, ...) \
  lockstep::emulation::launch_kernel<kernel>(config, __VA_ARGS__)

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
