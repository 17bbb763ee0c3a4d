#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/nonlinearity.cpp"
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

struct Gelu {
  static HWY_INLINE Vec forward(Vec x) { return x * gate(x); }
  static HWY_INLINE Vec backward(Vec x, Vec grad) {
    const Vec s = gate(x);
    const Vec z_slope = hn::MulAdd(x * x, splat(3 * kGeluCubic), splat(kGeluLinear));
    return grad * hn::MulAdd(s * (splat(1) - s) * x, z_slope, s);
  }
};

struct Relu {
  static HWY_INLINE Vec forward(Vec x) { return backward(x, x); }
  static HWY_INLINE Vec backward(Vec x, Vec grad) { return hn::IfThenZeroElse(x <= zeros(), grad); }
};

template <class Function, class T>
void apply(const NonlinearityArgs& args, Range range) {
  const T* xs = args.input.as<T>();
  const T* grads = args.output_grad.as<T>();
  T* outputs = args.output.as<T>();
  for_each_vector(range, [=](Index i, auto lanes) HWY_ATTR {
    const Vec x = lanes.get(xs + i);
    lanes.put(grads == nullptr ? Function::forward(x) : Function::backward(x, lanes.get(grads + i)),
              outputs + i);
  });
}

void nonlinearity_simd(const NonlinearityArgs& args, int threads) {
  with_type(args.input.dtype, [&]<class T>(T) {
    const auto kernel = args.function == Nonlinearity::relu ? apply<Relu, T> : apply<Gelu, T>;
    parallel_ranges(threads, args.input.size(), kElementsPerTask,
                    [&](Range range) { kernel(args, range); });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(nonlinearity_simd);

void nonlinearity(const NonlinearityArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(nonlinearity_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
