// The two passes of the step. Both are bound by memory, not by arithmetic.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include <span>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/stochastic_rounding-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

/// Builds up one block's statistics, a stride at a time.
class BlockMeter {
  using Doubles = hn::ScalableTag<double>;
  static constexpr Index kWidth = hn::MaxLanes(Doubles());

 public:
  static constexpr Index kStride = 2 * kWidth;

  HWY_INLINE BlockMeter() : even_(hn::Zero(Doubles())), odd_(even_), largest_(zeros()) {}

  HWY_INLINE void absorb(const float* from) {
    const hn::Rebind<float, Doubles> narrow_tag;
    const auto first = hn::PromoteTo(Doubles(), hn::LoadU(narrow_tag, from));
    const auto second = hn::PromoteTo(Doubles(), hn::LoadU(narrow_tag, from + kWidth));
    even_ = hn::MulAdd(first, first, even_);
    odd_ = hn::MulAdd(second, second, odd_);
    for (Index i = 0; i < kStride; i += kLanes)
      largest_ = hn::Max(largest_, hn::Abs(load(from + i)));
  }

  HWY_INLINE BlockStats finish(std::span<const float> rest) {
    for (; rest.size() >= kStride; rest = rest.subspan(kStride)) absorb(rest.data());
    std::array<float, kStride> tail{};
    std::ranges::copy(rest, tail.begin());
    absorb(tail.data());
    return {hn::GetLane(hn::SumOfLanes(Doubles(), even_ + odd_)), max_of(largest_)};
  }

 private:
  hn::Vec<Doubles> even_;
  hn::Vec<Doubles> odd_;
  Vec largest_;
};

/// A core reads memory half as fast again from several distant places at once as from one.
constexpr Index kStreams = 4;

/// In place if they are fp32 already, or else widened into `space`.
HWY_INLINE std::span<const float> as_floats(TensorView values, float* space) {
  if (!values.is_given()) return {};
  if (values.dtype == DType::fp32) return {values.as<float>(), values.as<float>() + values.cols};
  widen(values, 0, values.cols, space);
  return {space, space + values.cols};
}

/// Measures blocks first, first + gap, and so on side by side, each exactly as it would be alone.
void measure_together(const AnalyseArgs& args, Index first, Index gap, Index end) {
  std::array<std::span<const float>, kStreams> blocks;
  float* widened = thread_scratch(kStreams * kBlockSize);
  std::size_t shortest = kBlockSize;
  for (Index s = 0; s < kStreams; ++s) {
    if (const Index block = first + s * gap; block < end) {
      blocks[s] = as_floats(args.gradients.view(args.blocks[block]), widened + s * kBlockSize);
    }
    shortest = std::min(shortest, blocks[s].size());
  }

  Registers<BlockMeter, kStreams> meters;
  std::size_t done = 0;
  for (; done + BlockMeter::kStride <= shortest; done += BlockMeter::kStride) {
#pragma GCC unroll 4
    for (Index s = 0; s < kStreams; ++s) meters[s].absorb(blocks[s].data() + done);
  }
#pragma GCC unroll 4
  for (Index s = 0; s < kStreams; ++s) {
    const BlockStats stats = meters[s].finish(blocks[s].subspan(done));
    const Index block = first + s * gap;
    if (block < end)
      args.stats[block] = {stats.sum_squares, stats.largest,
                           static_cast<double>(args.blocks[block].tensor)};
  }
}

void analyse_simd(const AnalyseArgs& args, int threads) {
  const Index grain = std::max(kStreams, ceil_div(args.blocks.count, threads));
  parallel_ranges(threads, args.blocks.count, grain, [&](Range blocks) {
    const Index gap = ceil_div(blocks.size(), kStreams);
    for (Index i = 0; i < gap; ++i) measure_together(args, blocks.begin + i, gap, blocks.end);
  });
}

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

HWY_EXPORT(analyse_simd);
HWY_EXPORT(adamw_simd);

void analyse(const AnalyseArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(analyse_simd)(args, threads);
}

void adamw(const AdamWArgs& args, int threads) { HWY_DYNAMIC_DISPATCH(adamw_simd)(args, threads); }

}  // namespace lockstep::cpu
#endif
