#pragma once

#include <array>

#include "kernels/cuda/launch.cuh"

// Reductions by a fixed tree. All threads of the warp or block must call, and all get the result.

namespace lockstep::cuda {

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }

  /// Several sums at once, for the price of one pair of barriers.
  template <std::size_t kCount>
  __device__ std::array<float, kCount> operator()(std::array<float, kCount> a,
                                                  const std::array<float, kCount>& b) const {
#pragma unroll
    for (std::size_t i = 0; i < kCount; ++i) a[i] += b[i];
    return a;
  }
};

/// Passes over NaN.
struct Greatest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Least {
  __device__ Index operator()(Index a, Index b) const { return a < b ? a : b; }
};

template <class Combine, class T>
__device__ T across_warp(T value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = Combine()(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

template <class Combine, std::size_t kCount>
__device__ std::array<float, kCount> across_warp(std::array<float, kCount> values) {
#pragma unroll
  for (float& value : values) value = across_warp<Combine>(value);
  return values;
}

/// For a block of whole warps.
template <class Combine, class T>
__device__ T across_block(T value) {
  alignas(16) __shared__ std::array<T, kWarpSize> by_warp;
  value = across_warp<Combine>(value);
  if (lane() == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = by_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = Combine()(value, by_warp[warp]);
  }
  __syncthreads();  // The next call writes there again.
  return value;
}

}  // namespace lockstep::cuda
