// The two passes of the step. Both are bound by memory, not by arithmetic.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <span>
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
  constexpr std::uintptr_t kDistance = 512;
  // Through an integer, since the address may lie past the array.
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(position) + kDistance;
  hwy::Prefetch(reinterpret_cast<const T*>(address));  // NOLINT(performance-no-int-to-ptr)
}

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

/// Measures blocks first, first + gap, and so on side by side, each exactly as it would be alone.
void measure_together(const AnalyseArgs& args, Index first, Index gap, Index end) {
  std::array<std::span<const float>, kStreams> blocks;
  float* widened = thread_scratch(kStreams * kBlockSize);
  std::size_t shortest = kBlockSize;
  for (Index s = 0; s < kStreams; ++s) {
    if (const Index block = first + s * gap; block < end) {
      const std::size_t length = args.blocks[block].length;
      if (args.gradients.dtype == DType::fp32) {
        blocks[s] = {args.gradients.as<float>() + block * kBlockSize, length};
      } else {
        widen(args.gradients, block * kBlockSize, length, widened + s * kBlockSize);
        blocks[s] = {widened + s * kBlockSize, length};
      }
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
    if (first + s * gap < end) args.stats[first + s * gap] = stats;
  }
}

void analyse_simd(const AnalyseArgs& args, int threads) {
  const Index grain = std::max(kStreams, ceil_div(args.block_count, threads));
  parallel_ranges(threads, args.block_count, grain, [&](Range blocks) {
    const Index gap = ceil_div(blocks.size(), kStreams);
    for (Index i = 0; i < gap; ++i) measure_together(args, blocks.begin + i, gap, blocks.end);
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
