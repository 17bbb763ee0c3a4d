#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <limits>

#include "core/cuda/cuda_device.hpp"

// Grids are flat, and all kernels start here.

namespace lockstep::cuda {

inline constexpr int kWarpSize = 32;
/// Per block, for kernels that have no reason to differ.
inline constexpr int kThreads = 256;
/// Of dynamic shared memory. A block can have 99 KiB in all on sm_89 and sm_120.
inline constexpr int kMostSharedBytes = (99 << 10) - 512;

extern __shared__ uint4 dynamic_shared_memory[];  // NOLINT(*-avoid-c-arrays)

/// With `shared_bytes` of dynamic shared memory for each block.
template <auto kKernel, class... Args>
void launch_with_shared(CudaStream& stream, Index blocks, int threads, Index shared_bytes,
                        const Args&... args) {
  if (blocks == 0) return;
  constexpr Index kSharedBytesUnasked = 32 << 10;  // Of 48 KiB, which static memory counts in.
  if (shared_bytes > kSharedBytesUnasked) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes),
          "asking for shared memory");
  }
  const bool fits = blocks <= std::numeric_limits<std::int32_t>::max();
  check(fits ? cudaSuccess : cudaErrorInvalidConfiguration, "sizing a kernel's grid");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream.handle();
  check(cudaLaunchKernelEx(&config, kKernel, args...), "launching a kernel");
}

template <auto kKernel, class... Args>
void launch(CudaStream& stream, Index blocks, int threads, const Args&... args) {
  launch_with_shared<kKernel>(stream, blocks, threads, 0, args...);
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
