// The statistics of blocks of gradients, on their own or while they are summed.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/analyse.cpp"
#include <hwy/foreach_target.h>

#include <span>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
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

/// Sums one block of the terms, and measures the rounded sums while they are in registers.
template <class T>
class BlockSummer {
 public:
  HWY_INLINE BlockSummer() {}  // NOLINT(modernize-use-equals-default): it must have the target.

  HWY_INLINE void advance(std::span<const void* const> terms, T* sum, Index first) {
    std::array<float, BlockMeter::kStride> rounded;
    for (Index i = 0; i < BlockMeter::kStride; i += kLanes) {
      add(terms, sum, first + i, WholeVector{});
      store(load(sum + first + i), &rounded[i]);
    }
    meter_.absorb(rounded.data());
  }

  HWY_INLINE BlockStats finish(std::span<const void* const> terms, T* sum, Range rest) {
    for (; rest.size() >= BlockMeter::kStride; rest.begin += BlockMeter::kStride)
      advance(terms, sum, rest.begin);
    for_each_vector(rest, [=](Index i, auto lanes) HWY_ATTR { add(terms, sum, i, lanes); });
    std::array<float, BlockMeter::kStride> rounded;
    copy_converting(sum + rest.begin, rounded.data(), rest.size());
    return meter_.finish(std::span(rounded).first(rest.size()));
  }

 private:
  template <class Lanes>
  static HWY_INLINE void add(std::span<const void* const> terms, T* sum, Index at, Lanes lanes) {
    for (const void* term : terms) prefetch_ahead(static_cast<const T*>(term) + at);
    Vec total = lanes.get(static_cast<const T*>(terms.front()) + at);
    for (const void* term : terms.subspan(1)) total += lanes.get(static_cast<const T*>(term) + at);
    lanes.put(total, sum + at);
  }

  BlockMeter meter_;
};

/// Blocks that are summed side by side. Each is read from as many places as there are terms.
constexpr Index kAtOnce = 2;

/// As measure_together().
template <class T>
void sum_together(std::span<const void* const> terms, const AnalyseArgs& args, Index first,
                  Index gap, Index end) {
  std::array<Range, kAtOnce> blocks;
  Index shortest = kBlockSize;
  for (Index s = 0; s < kAtOnce; ++s) {
    if (first + s * gap < end) {
      const Block block = args.blocks[first + s * gap];
      blocks[s] = {args.gradients.index_of(block), args.gradients.index_of(block) + block.length};
    }
    shortest = std::min(shortest, blocks[s].size());
  }

  T* sum = static_cast<T*>(args.gradients.flat);
  Registers<BlockSummer<T>, kAtOnce> summers;
  Index done = 0;
  for (; done + BlockMeter::kStride <= shortest; done += BlockMeter::kStride) {
#pragma GCC unroll 4
    for (Index s = 0; s < kAtOnce; ++s) summers[s].advance(terms, sum, blocks[s].begin + done);
  }
#pragma GCC unroll 4
  for (Index s = 0; s < kAtOnce; ++s) {
    const BlockStats stats = summers[s].finish(terms, sum, {blocks[s].begin + done, blocks[s].end});
    const Index block = first + s * gap;
    if (block < end)
      args.stats[block] = {stats.sum_squares, stats.largest,
                           static_cast<double>(args.blocks[block].tensor)};
  }
}

void sum_and_analyse_simd(std::span<const void* const> terms, const AnalyseArgs& args,
                          int threads) {
  const Index grain = std::max<Index>(kAtOnce, ceil_div(args.blocks.count, threads));
  with_type(args.gradients.dtype, [&]<class T>(T) {
    parallel_ranges(threads, args.blocks.count, grain, [&](Range blocks) {
      const Index gap = ceil_div(blocks.size(), kAtOnce);
      for (Index i = 0; i < gap; ++i)
        sum_together<T>(terms, args, blocks.begin + i, gap, blocks.end);
    });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(analyse_simd);
HWY_EXPORT(sum_and_analyse_simd);

void analyse(const AnalyseArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(analyse_simd)(args, threads);
}

void sum_and_analyse(std::span<const void* const> terms, const AnalyseArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(sum_and_analyse_simd)(terms, args, threads);
}

}  // namespace lockstep::cpu
#endif
