#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gelu.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"
#include "kernels/gelu_constants.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec gate(Vec x) {
  const Vec minus_z = x * hn::MulAdd(x * x, splat(-kGeluCubic), splat(-kGeluLinear));
  return splat(1) / (splat(1) + exponential(minus_z));
}

void gelu_simd(TensorView input, TensorView output, int threads) {
  with_type(input.dtype, [&]<class T>(T) {
    const T* xs = input.as<T>();
    T* ys = output.as<T>();
    parallel_ranges(threads, input.size(), kElementsPerTask, [=](Range range) HWY_ATTR {
      for_each_vector(range, [=](Index i, auto lanes) HWY_ATTR {
        const Vec x = lanes.get(xs + i);
        lanes.put(x * gate(x), ys + i);
      });
    });
  });
}

void gelu_backward_simd(TensorView input, TensorView grad, int threads) {
  with_type(input.dtype, [&]<class T>(T) {
    const T* xs = input.as<T>();
    T* grads = grad.as<T>();
    parallel_ranges(threads, input.size(), kElementsPerTask, [=](Range range) HWY_ATTR {
      for_each_vector(range, [=](Index i, auto lanes) HWY_ATTR {
        const Vec x = lanes.get(xs + i);
        const Vec s = gate(x);
        const Vec z_slope = hn::MulAdd(x * x, splat(3 * kGeluCubic), splat(kGeluLinear));
        const Vec slope = hn::MulAdd(s * (splat(1) - s) * x, z_slope, s);
        lanes.put(lanes.get(grads + i) * slope, grads + i);
      });
    });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(gelu_simd);
HWY_EXPORT(gelu_backward_simd);

void gelu(TensorView input, TensorView output, int threads) {
  HWY_DYNAMIC_DISPATCH(gelu_simd)(input, output, threads);
}

void gelu_backward(TensorView input, TensorView grad, int threads) {
  HWY_DYNAMIC_DISPATCH(gelu_backward_simd)(input, grad, threads);
}

}  // namespace lockstep::cpu
#endif
