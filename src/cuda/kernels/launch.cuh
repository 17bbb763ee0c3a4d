#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>

#include "cuda/cuda_device.hpp"

// Grids are flat, and all kernels start here.

namespace lockstep::cuda {

inline constexpr int kWarpSize = 32;
/// Per block, for kernels that have no reason to differ.
inline constexpr int kThreads = 256;

template <auto kKernel, class... Args>
void launch(CudaStream& stream, Index blocks, int threads, const Args&... args) {
  if (blocks == 0) return;
  const bool fits = blocks <= std::numeric_limits<std::int32_t>::max();
  check(fits ? cudaSuccess : cudaErrorInvalidConfiguration, "sizing a kernel's grid");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = stream.handle();
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

/// At least `tasks` threads, numbered by thread_in_grid().
template <auto kKernel, class... Args>
void launch_threads(CudaStream& stream, Index tasks, const Args&... args) {
  launch<kKernel>(stream, ceil_div(tasks, kThreads), kThreads, args...);
}

/// At least `tasks` warps, numbered by warp_in_grid().
template <auto kKernel, class... Args>
void launch_warps(CudaStream& stream, Index tasks, const Args&... args) {
  launch_threads<kKernel>(stream, tasks * kWarpSize, args...);
}

__device__ inline Index thread_in_grid() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline Index warp_in_grid() { return thread_in_grid() / kWarpSize; }
__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

}  // namespace lockstep::cuda
