#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/nonlinearity.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gelu-inl.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/stochastic_rounding-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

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

template <class T>
void swiglu_of_row(const SwiGluArgs& args, Index row) {
  const Index width = args.input.cols / 2;
  const T* gates = args.input.as<T>() + row * 2 * width;
  const T* grads = args.output_grad.as<T>();
  T* output = args.output.as<T>() + row * args.output.cols;
  for_each_vector({0, width}, [=](Index i, auto lanes) HWY_ATTR {
    const Vec x = lanes.get(gates + i);
    const Vec value = lanes.get(gates + width + i);
    const Vec sigmoid = splat(1) / (splat(1) + exponential(hn::Neg(x)));
    const Vec silu = x * sigmoid;
    if (grads == nullptr) return lanes.put(silu * value, output + i);
    const Vec grad = lanes.get(grads + row * width + i);
    lanes.put(grad * value * hn::MulAdd(silu, splat(1) - sigmoid, sigmoid), output + i);
    lanes.put(grad * silu, output + width + i);
  });
}

void swiglu_simd(const SwiGluArgs& args, int threads) {
  with_type(args.input.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.input.rows, rows_per_task(args.input.cols), [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) swiglu_of_row<T>(args, row);
    });
  });
}

template <class T>
void scale_row(const ScaleArgs& args, Index row) {
  const auto row_of = [row](TensorView view) {
    return view.is_given() ? view.as<T>() + row * view.stride() : nullptr;
  };
  const T* input = row_of(args.input);
  const T* addend = row_of(args.addend);
  T* output = row_of(args.output);
  const std::uint32_t key = args.dropout.key_of(row);
  for_each_vector({0, args.input.cols}, [&](Index i, auto lanes) HWY_ATTR {
    Vec value = lanes.get(input + i) * splat(args.factor);
    if (args.dropout.is_on()) value *= dropout_factors(args.dropout, rounding_noises(key, i));
    lanes.put(addend != nullptr ? value + lanes.get(addend + i) : value, output + i);
  });
}

void scale_simd(const ScaleArgs& args, int threads) {
  with_type(args.input.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.input.rows, rows_per_task(args.input.cols), [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) scale_row<T>(args, row);
    });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(nonlinearity_simd);
HWY_EXPORT(swiglu_simd);
HWY_EXPORT(scale_simd);

void scale(const ScaleArgs& args, int threads) { HWY_DYNAMIC_DISPATCH(scale_simd)(args, threads); }

void swiglu(const SwiGluArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(swiglu_simd)(args, threads);
}

void nonlinearity(const NonlinearityArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(nonlinearity_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
