#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/layer_norm.cpp"
#include <hwy/foreach_target.h>

#include <cmath>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

/// One row's mean and reciprocal deviation, as forward saved them.
struct Moments {
  float mean;
  float scale;

  HWY_INLINE Vec normalize(Vec x) const { return (x - splat(mean)) * splat(scale); }
};

template <class T>
void normalize_row(const LayerNormArgs& args, Index row) {
  const Range all{0, args.input.cols};
  const auto width = static_cast<float>(all.end);
  const T* x = args.input.as<T>() + row * all.end;
  const T* weight = args.weight.as<T>();
  const T* bias = args.bias.as<T>();
  T* y = args.output.as<T>() + row * all.end;

  Vec sum = zeros();
  if (args.kind == Norm::layer)
    for_each_vector(all, [&](Index i, auto lanes) HWY_ATTR { sum += lanes.get(x + i); });
  const float mean = sum_of(sum) / width;

  // A second pass, since E[x^2] - mean^2 cancels when the mean is large.
  Vec squares = zeros();
  for_each_vector(all, [&](Index i, auto lanes) HWY_ATTR {
    const Vec centred = lanes.padded(lanes.get(x + i) - splat(mean), 0);
    squares = hn::MulAdd(centred, centred, squares);
  });
  const Moments moments{mean, 1 / std::sqrt(sum_of(squares) / width + args.epsilon)};
  args.moments.as<Moments>()[row] = moments;

  for_each_vector(all, [&](Index i, auto lanes) HWY_ATTR {
    const Vec normal = moments.normalize(lanes.get(x + i));
    const Vec offset = bias != nullptr ? lanes.get(bias + i) : zeros();
    lanes.put(hn::MulAdd(normal, lanes.get(weight + i), offset), y + i);
  });
}

template <class T>
void input_grad_of_row(const LayerNormBackwardArgs& args, Index row) {
  const Range all{0, args.input.cols};
  const auto width = static_cast<float>(all.end);
  const T* x = args.input.as<T>() + row * all.end;
  const T* dy = args.output_grad.as<T>() + row * all.end;
  const T* weight = args.weight.as<T>();
  const T* addends = args.addend.as<T>();
  T* dx = args.input_grad.as<T>() + row * all.end;
  const Moments moments = args.moments.as<Moments>()[row];

  // Normalizing ignores a shift and a stretch of the row, so those two parts drop out.
  Vec shift = zeros();
  Vec stretch = zeros();
  for_each_vector(all, [&](Index i, auto lanes) HWY_ATTR {
    const Vec grad = lanes.get(dy + i) * lanes.get(weight + i);
    shift += grad;
    stretch = hn::MulAdd(grad, moments.normalize(lanes.get(x + i)), stretch);
  });
  shift = args.kind == Norm::layer ? splat(sum_of(shift) / width) : zeros();
  stretch = splat(sum_of(stretch) / width);

  for_each_vector(all, [&](Index i, auto lanes) HWY_ATTR {
    const Vec grad = lanes.get(dy + i) * lanes.get(weight + i) - shift;
    const Vec rest = hn::NegMulAdd(moments.normalize(lanes.get(x + i)), stretch, grad);
    const Vec addend = addends != nullptr ? lanes.get(addends + row * all.end + i) : zeros();
    lanes.put(hn::MulAdd(rest, splat(moments.scale), addend), dx + i);
  });
}

constexpr Index kStrip = 128;

template <class T>
void parameter_grads_of_strip(const LayerNormBackwardArgs& args, Range strip) {
  HWY_ALIGN std::array<float, kStrip> weight_grad{};
  HWY_ALIGN std::array<float, kStrip> bias_grad{};
  for (Index row = 0; row < args.input.rows; ++row) {
    const T* x = args.input.as<T>() + row * args.input.cols + strip.begin;
    const T* dy = args.output_grad.as<T>() + row * args.input.cols + strip.begin;
    const Moments moments = args.moments.as<Moments>()[row];
    for_each_vector({0, strip.size()}, [&](Index i, auto lanes) HWY_ATTR {
      const Vec grad = lanes.get(dy + i);
      const Vec normal = moments.normalize(lanes.get(x + i));
      store(hn::MulAdd(grad, normal, load(&weight_grad[i])), &weight_grad[i]);
      store(grad + load(&bias_grad[i]), &bias_grad[i]);
    });
  }
  if (args.weight_grad.view.is_given())
    deposit(weight_grad.data(), args.weight_grad, strip.begin, strip.size());
  if (args.bias_grad.view.is_given())
    deposit(bias_grad.data(), args.bias_grad, strip.begin, strip.size());
}

void layer_norm_simd(const LayerNormArgs& args, int threads) {
  with_type(args.input.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.input.rows, rows_per_task(args.input.cols), [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) normalize_row<T>(args, row);
    });
  });
}

void layer_norm_backward_simd(const LayerNormBackwardArgs& args, int threads) {
  with_type(args.input.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.input.rows, rows_per_task(args.input.cols), [&](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) input_grad_of_row<T>(args, row);
    });
    if (!args.weight_grad.view.is_given() && !args.bias_grad.view.is_given()) return;
    parallel_ranges(threads, args.input.cols, kStrip,
                    [&](Range strip) { parameter_grads_of_strip<T>(args, strip); });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(layer_norm_simd);
HWY_EXPORT(layer_norm_backward_simd);

void layer_norm(const LayerNormArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(layer_norm_simd)(args, threads);
}

void layer_norm_backward(const LayerNormBackwardArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(layer_norm_backward_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
