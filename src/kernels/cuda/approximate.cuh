#pragma once

#include <cmath>
#include <numbers>

// One instruction each, where expf() and a division take about ten. They are within 2 ulp, keep
// NaN and infinity, and flush subnormal numbers to zero. For activations, never for the optimizer.

namespace lockstep::cuda {

/// Rounding x log2(e) adds a relative error of |x| 2^-24.
__device__ inline float approximate_exp(float x) {
  float power = x * std::numbers::log2e_v<float>;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  power = std::exp2(power);
  return std::fpclassify(power) == FP_SUBNORMAL ? 0 : power;
#endif
}

__device__ inline float approximate_sigmoid(float x) {
  float value = 1 + approximate_exp(-x);
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
#else
  value = 1 / value;
#endif
  return value;
}

}  // namespace lockstep::cuda
