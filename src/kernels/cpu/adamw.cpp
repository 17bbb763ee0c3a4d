// One pass, which is bound by memory and not by arithmetic.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include <type_traits>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/stochastic_rounding-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

template <class Gradient, class Weight, class Moment>
void adamw_block(const AdamWArgs& args, const Block& block, const UpdateCoefficients c) {
  const auto* gradients = args.gradients.find<Gradient>(block);
  auto* weights = args.weights.find<Weight>(block);
  auto* ms = args.m.find<Moment>(block);
  auto* vs = args.v.find<Moment>(block);
  auto* maxima = args.v_max.find<Moment>(block);
  auto* masters = args.master.find<float>(block);
  const std::uint32_t key =
      std::is_same_v<Moment, float>
          ? 0
          : rounding_key(args.seed, args.update_numbers[block.tensor], block.tensor);
  const auto read = [](const auto* from, auto lanes) HWY_ATTR {
    prefetch_ahead(from);
    return lanes.get(from);
  };
  for_each_vector({0, block.length}, [=](Index i, auto lanes) HWY_ATTR {
    // Two multiplications, since the product of the two factors can underflow.
    const Vec g = read(gradients + i, lanes) * splat(c.unscale) * splat(c.clip);
    const Vec old = masters != nullptr ? read(masters + i, lanes) : read(weights + i, lanes);
    Vec m = hn::MulAdd(splat(c.beta1), read(ms + i, lanes), splat(c.rest1) * g);
    Vec v = hn::MulAdd(splat(c.beta2), read(vs + i, lanes), splat(c.rest2) * g * g);
    const WordVec noise = rounding_noises(key, block.offset + i);
    m = put_moment(lanes, m, noise, ms + i);
    v = put_moment(lanes, v, hn::ShiftRight<16>(noise), vs + i);
    if (maxima != nullptr) {
      const Vec highest = read(maxima + i, lanes);
      v = hn::IfThenElse(highest > v, highest, v);
      lanes.put(v, maxima + i);
    }
    const Vec denominator = hn::MulAdd(hn::Sqrt(v), splat(c.v_correction), splat(c.eps));
    // The rate comes before the division, which a tiny eps could otherwise overflow.
    const Vec weight = hn::MulSub(old, splat(c.decay), splat(c.step_size) * m / denominator);
    if (masters != nullptr) lanes.put(weight, masters + i);
    lanes.put(weight, weights + i);
  });
}

void adamw_simd(const AdamWArgs& args, int threads) {
  void (*kernel)(const AdamWArgs&, const Block&, UpdateCoefficients) = nullptr;
  with_type(args.gradients.dtype, [&]<class Gradient>(Gradient) {
    with_type(args.weights.dtype, [&]<class Weight>(Weight) {
      with_moment_type(args.m.dtype, [&]<class Moment>(Moment) {
        kernel = adamw_block<Gradient, Weight, Moment>;
      });
    });
  });
  parallel_ranges(threads, args.blocks.count, kBlocksPerTask, [&](Range blocks) {
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      const Block block = args.blocks[index];
      const UpdateCoefficients& coefficients = args.coefficients[block.tensor];
      if (coefficients.active) kernel(args, block, coefficients);
    }
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(adamw_simd);

void adamw(const AdamWArgs& args, int threads) { HWY_DYNAMIC_DISPATCH(adamw_simd)(args, threads); }

}  // namespace lockstep::cpu
#endif
