// Sums and copies of whole arrays.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sums.cpp"
#include <hwy/foreach_target.h>

#include <cstring>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void sum_range(std::span<const void* const> terms, T* sum, Range range) {
  for_each_vector(range, [=](Index i, auto lanes) HWY_ATTR {
    for (const void* term : terms) prefetch_ahead(static_cast<const T*>(term) + i);
    Vec total = lanes.get(static_cast<const T*>(terms.front()) + i);
    for (const void* term : terms.subspan(1)) total += lanes.get(static_cast<const T*>(term) + i);
    lanes.put(total, sum + i);
  });
}

/// fp64 carries only a few statistics per block, too little to be worth vectors.
void sum_range(std::span<const void* const> terms, double* sum, Range range) {
  for (Index i = range.begin; i < range.end; ++i) {
    double total = 0;
    for (const void* term : terms) total += static_cast<const double*>(term)[i];
    sum[i] = total;
  }
}

void sum_arrays_simd(std::span<const void* const> terms, TensorView sum, int threads) {
  parallel_ranges(threads, sum.size(), kElementsPerTask, [&](Range range) {
    if (sum.dtype == DType::fp64) return sum_range(terms, sum.as<double>(), range);
    with_type(sum.dtype, [&]<class T>(T) { sum_range(terms, sum.as<T>(), range); });
  });
}

template <class T>
void accumulate_range(const AccumulateArgs& args, Range range) {
  for_each_vector(range, [args](Index i, auto lanes) HWY_ATTR {
    float* sum = args.sum.as<float>() + i;
    Vec total = args.is_first ? zeros() : lanes.get(sum);
    for (Index row = 0; row < args.terms.rows; ++row)
      total += lanes.get(args.terms.as<T>() + row * args.terms.cols + i);
    lanes.put(total, sum);
  });
}

void accumulate_simd(const AccumulateArgs& args, int threads) {
  parallel_ranges(threads, args.sum.size(), kElementsPerTask, [&](Range range) {
    with_type(args.terms.dtype, [&]<class T>(T) { accumulate_range<T>(args, range); });
  });
}

void sum_rows_simd(TensorView input, GradientSlot sum, int threads) {
  // Split by columns, so that each sum runs over the rows in order.
  constexpr Index kWidestStrip = 2048;
  const Index width =
      std::clamp<Index>(round_up(ceil_div(input.cols, threads), 64), 64, kWidestStrip);
  parallel_ranges(threads, input.cols, width, [&](Range strip) HWY_ATTR {
    HWY_ALIGN std::array<float, kWidestStrip> totals{};
    add_rows(input.column_range(strip), totals.data());
    deposit(totals.data(), sum, strip.begin, strip.size());
  });
}

void convert_simd(TensorView from, TensorView to, int threads) {
  parallel_ranges(threads, from.size(), kElementsPerTask, [&](Range range) {
    float* widened = thread_scratch(kElementsPerTask);
    widen(from, range.begin, range.size(), widened);
    narrow(widened, to, range.begin, range.size());
  });
}

/// Reads ahead across pages, as memcpy does not: a block is too short for it to get going.
void copy_into_cache(const std::uint8_t* from, std::uint8_t* to, Index bytes) {
  const hn::ScalableTag<std::uint8_t> tag;
  Index i = 0;
  for (; i + Index{hn::MaxLanes(tag)} <= bytes; i += hn::MaxLanes(tag)) {
    prefetch_ahead(from + i);
    hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
  }
  std::memcpy(to + i, from + i, bytes - i);
}

/// An ordinary store first reads the line that it replaces, which is a third of a copy's traffic.
void copy_past_cache(const std::uint8_t* from, std::uint8_t* to, Index bytes) {
  constexpr Index kLine = 64;
  const hn::ScalableTag<std::uint8_t> tag;
  const Index head =
      std::min(bytes, static_cast<Index>(-reinterpret_cast<std::uintptr_t>(to) % kLine));
  const Index tail = bytes - (bytes - head) % kLine;
  std::memcpy(to, from, head);
  for (Index i = head; i < tail; i += hn::MaxLanes(tag))
    hn::Stream(hn::LoadU(tag, from + i), tag, to + i);
  std::memcpy(to + tail, from + tail, bytes - tail);
}

void copy_block(TensorView from, TensorView to, bool is_for_later) {
  if (!from.is_given()) {
    std::memset(to.data, 0, to.bytes());
  } else if (from.dtype == to.dtype && is_for_later && to.size() == kBlockSize) {
    copy_past_cache(from.as<std::uint8_t>(), to.as<std::uint8_t>(), to.bytes());
  } else if (from.dtype == to.dtype) {
    copy_into_cache(from.as<std::uint8_t>(), to.as<std::uint8_t>(), to.bytes());
  } else if (to.dtype == DType::fp32) {
    widen(from, 0, to.size(), to.as<float>());
  } else {
    float* widened = thread_scratch(kBlockSize);
    widen(from, 0, to.size(), widened);
    narrow(widened, to, 0, to.size());
  }
}

void copy_blocks_simd(const CopyBlocksArgs& args, int threads) {
  parallel_ranges(threads, args.blocks.count, kBlocksPerTask, [&](Range blocks) {
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      copy_block(args.from.view(args.blocks[index]), args.to.view(args.blocks[index]),
                 args.is_for_later);
    }
    if (args.is_for_later) hwy::FlushStream();
  });
}

void divide_simd(TensorView values, float divisor, int threads) {
  with_type(values.dtype, [&]<class T>(T) {
    T* data = values.as<T>();
    parallel_ranges(threads, values.size(), kElementsPerTask, [=](Range range) HWY_ATTR {
      for_each_vector(range, [=](Index i, auto lanes) HWY_ATTR {
        lanes.put(lanes.get(data + i) / splat(divisor), data + i);
      });
    });
  });
}

void checksum_simd(const ChecksumArgs& args, int threads) {
  parallel_for(threads, args.runs(), [&](Index word) HWY_ATTR {
    float* widened = thread_scratch(kBlockSize);
    std::uint64_t sum = 0;
    for (Index index = 0; index < ceil_div(args.run(word).size(), kBlockSize); ++index) {
      const Range block = piece_of(args.run(word), kBlockSize, index);
      widen(args.values, block.begin, block.size(), widened);
      for (Index i = 0; i < block.size(); ++i)
        sum += ChecksumArgs::term(widened[i], block.begin + i);
    }
    args.absorb(word, sum);
  });
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(sum_arrays_simd);
HWY_EXPORT(accumulate_simd);
HWY_EXPORT(sum_rows_simd);
HWY_EXPORT(convert_simd);
HWY_EXPORT(copy_blocks_simd);
HWY_EXPORT(divide_simd);
HWY_EXPORT(checksum_simd);
HWY_EXPORT(target_name);

void sum_arrays(std::span<const void* const> terms, TensorView sum, int threads) {
  HWY_DYNAMIC_DISPATCH(sum_arrays_simd)(terms, sum, threads);
}

void add(TensorView from, TensorView to, int threads) {
  sum_arrays(std::array<const void*, 2>{to.data, from.data}, to, threads);
}

void accumulate(const AccumulateArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(accumulate_simd)(args, threads);
}

void sum_rows(TensorView input, GradientSlot sum, int threads) {
  HWY_DYNAMIC_DISPATCH(sum_rows_simd)(input, sum, threads);
}

void convert(TensorView from, TensorView to, int threads) {
  HWY_DYNAMIC_DISPATCH(convert_simd)(from, to, threads);
}

void copy_blocks(const CopyBlocksArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(copy_blocks_simd)(args, threads);
}

void divide(TensorView values, float divisor, int threads) {
  HWY_DYNAMIC_DISPATCH(divide_simd)(values, divisor, threads);
}

void checksum(const ChecksumArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(checksum_simd)(args, threads);
}

std::string instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace lockstep::cpu
#endif
