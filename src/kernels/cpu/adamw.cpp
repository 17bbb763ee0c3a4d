// The two passes of the step. Both are bound by memory, not by arithmetic.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <type_traits>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kBlocksPerTask = kElementsPerTask / kBlockSize;

/// The processor's own prefetcher starts anew on each page; this one does not.
template <class T>
HWY_INLINE void prefetch_ahead(const T* position) {
  constexpr std::uintptr_t kDistance = 1024;
  // Through an integer, since the address may lie past the array.
  hwy::Prefetch(reinterpret_cast<const T*>(reinterpret_cast<std::uintptr_t>(position) +
                                           kDistance));  // NOLINT(performance-no-int-to-ptr)
}

BlockStats measure(const float* values, Index length) {
  using Doubles = hn::ScalableTag<double>;
  using Narrow = hn::Rebind<float, Doubles>;
  constexpr Index kWidth = hn::MaxLanes(Doubles());
  constexpr Index kChains = 4;  // Independent sums hide the latency of each.
  constexpr Index kStride = kChains * kWidth;

  std::array<hn::Vec<Doubles>, kChains> sums;
  sums.fill(hn::Zero(Doubles()));
  Vec largest = zeros();
  const auto absorb = [&](const float* from) HWY_ATTR {
    for (Index chain = 0; chain < kChains; ++chain) {
      const auto wide = hn::PromoteTo(Doubles(), hn::LoadU(Narrow(), from + chain * kWidth));
      sums[chain] = hn::MulAdd(wide, wide, sums[chain]);
    }
    for (Index i = 0; i < kStride; i += kLanes) largest = hn::Max(largest, hn::Abs(load(from + i)));
  };

  Index i = 0;
  for (; i + kStride <= length; i += kStride) {
    prefetch_ahead(values + i);
    absorb(values + i);
  }
  std::array<float, kStride> tail{};
  std::copy(values + i, values + length, tail.begin());
  absorb(tail.data());

  const auto total = hn::SumOfLanes(Doubles(), (sums[0] + sums[1]) + (sums[2] + sums[3]));
  return {.sum_squares = hn::GetLane(total), .largest = max_of(largest)};
}

void analyse_simd(const AnalyseArgs& args, int threads) {
  parallel_ranges(threads, args.block_count, kBlocksPerTask, [&](Range blocks) HWY_ATTR {
    HWY_ALIGN std::array<float, kBlockSize> widened;
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Index length = args.blocks[block].length;
      const float* values = widened.data();
      if (args.gradients.dtype == DType::fp32) {
        values = args.gradients.as<float>() + block * kBlockSize;
      } else {
        widen(args.gradients, block * kBlockSize, length, widened.data());
      }
      args.stats[block] = measure(values, length);
    }
  });
}

template <class Gradient, class Weight>
void update_block(const UpdateArgs& args, Range elements, const UpdateCoefficients c) {
  const auto* gradients = args.gradients.as<Gradient>();
  auto* weights = args.weights.as<Weight>();
  float* ms = args.m;
  float* vs = args.v;
  float* masters = args.master;
  for_each_vector(elements, [=](Index i, auto lanes) HWY_ATTR {
    prefetch_ahead(gradients + i);
    prefetch_ahead(ms + i);
    prefetch_ahead(vs + i);
    prefetch_ahead(masters + i);
    // Two multiplications, since the product of the two factors can underflow.
    const Vec g = lanes.get(gradients + i) * splat(c.unscale) * splat(c.clip);
    const Vec m = hn::MulAdd(splat(c.beta1), lanes.get(ms + i), splat(c.rest1) * g);
    const Vec v = hn::MulAdd(splat(c.beta2), lanes.get(vs + i), splat(c.rest2) * g * g);
    const Vec denominator = hn::MulAdd(hn::Sqrt(v), splat(c.v_correction), splat(c.eps));
    // The rate comes before the division, which a tiny eps could otherwise overflow.
    const Vec move = splat(c.step_size) * m / denominator;
    const Vec master = hn::MulSub(lanes.get(masters + i), splat(c.decay), move);
    lanes.put(m, ms + i);
    lanes.put(v, vs + i);
    lanes.put(master, masters + i);
    if constexpr (!std::is_same_v<Weight, float>) lanes.put(master, weights + i);
  });
}

void update_simd(const UpdateArgs& args, int threads) {
  void (*kernel)(const UpdateArgs&, Range, UpdateCoefficients) = nullptr;
  with_type(args.gradients.dtype, [&]<class Gradient>(Gradient) {
    with_type(args.weights.dtype,
              [&]<class Weight>(Weight) { kernel = update_block<Gradient, Weight>; });
  });
  parallel_ranges(threads, args.block_count, kBlocksPerTask, [&](Range blocks) {
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      const Block block = args.blocks[index];
      if (block.length == 0 || !args.coefficients[block.tensor].active) continue;
      const Index first = index * kBlockSize;
      kernel(args, {first, first + block.length}, args.coefficients[block.tensor]);
    }
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(analyse_simd);
HWY_EXPORT(update_simd);

void analyse(const AnalyseArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(analyse_simd)(args, threads);
}

void update(const UpdateArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(update_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
