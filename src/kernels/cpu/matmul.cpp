// The product in Goto's manner: a few rows of a stay in the first-level cache, a block of b in the
// second, and a tile of c in registers. Packing widens 16-bit operands on the way, and a strip of c
// gets its bias and its epilogue while it is in the cache.
//
// Each element is summed in the order of depth, in slabs that follow from the depth alone. So the
// bits do not depend on how c is shared out among threads, which a BLAS does not promise.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include <type_traits>

#include "core/stopwatch.hpp"
#include "kernels/cpu/gelu-inl.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kTileRows = 6;
constexpr Index kTileCols = 2 * kLanes;
constexpr Index kSlabDepth = 384;
constexpr Index kBlockCols = 192;
constexpr Index kTaskRows = 172 * kTileRows;
constexpr Index kTaskCols = 8 * kBlockCols;
/// Of packed rows. A power of two apart, they would compete for the same sets of the cache.
constexpr Index kRowStride = kSlabDepth + 16;
/// How many rows of an operand are widened or transposed at a time.
constexpr Index kBand = 32;
/// The processor's own prefetcher does not follow a jump to the next row.
constexpr Index kRowsAhead = 4;

struct Scratch {
  std::array<float, kTaskRows * kRowStride> a;
  /// Tile by tile, each with its columns side by side at every depth.
  std::array<float, kSlabDepth * kBlockCols> b;
  std::array<float, std::max(kBand* kTaskRows, kTileCols* kSlabDepth)> widened;
  /// For a c of 16 bits.
  std::array<float, kTaskRows * kTaskCols> sums;
};

/// Part of `matrix` as fp32: in place if it is that already, or else widened into `space`.
Panel panel_of(TensorView matrix, Range down, Range across, float* space) {
  const Index first = down.begin * matrix.stride() + across.begin;
  if (matrix.dtype == DType::fp32) return {matrix.as<float>() + first, matrix.stride()};
  const Panel panel{space, across.size()};
  for (Index row = 0; row < down.size(); ++row) {
    widen(matrix, first + row * matrix.stride(), across.size(), panel.row(row));
  }
  return panel;
}

void pack_a(const MatmulArgs& args, Range rows, Range depth, Scratch& scratch) {
  const Panel packed{scratch.a.data(), kRowStride};
  if (args.transpose_a) {
    for (Index index = 0; index < ceil_div(depth.size(), kBand); ++index) {
      const Range band = piece_of(depth, kBand, index);
      transpose(panel_of(args.a, band, rows, scratch.widened.data()), band.size(), rows.size(),
                {packed.data + index * kBand, kRowStride});
    }
  } else {
    with_type(args.a.dtype, [&]<class T>(T) HWY_ATTR {
      for (Index row = 0; row < rows.size(); ++row) {
        const T* from = args.a.as<T>() + (rows.begin + row) * args.a.stride() + depth.begin;
        const T* later =
            row + kRowsAhead < rows.size() ? from + kRowsAhead * args.a.stride() : from;
        for_each_vector({0, depth.size()}, [&](Index i, auto lanes) HWY_ATTR {
          hwy::Prefetch(later + i);
          lanes.put(lanes.get(from + i), packed.row(row) + i);
        });
      }
    });
  }
  std::fill(packed.row(rows.size()), packed.row(round_up(rows.size(), kTileRows)), 0.0F);
}

void pack_b(const MatmulArgs& args, Range cols, Range depth, Scratch& scratch) {
  const auto tile_at = [&](Index col) {
    return Panel{scratch.b.data() + col * depth.size(), kTileCols};
  };
  if (const Index whole = cols.size() / kTileCols * kTileCols; whole < cols.size())
    std::fill_n(tile_at(whole).data, depth.size() * kTileCols, 0.0F);
  if (args.transpose_b) {
    for (Index col = 0; col < cols.size(); col += kTileCols) {
      const Range tile = piece_of(cols, kTileCols, col / kTileCols);
      transpose(panel_of(args.b, tile, depth, scratch.widened.data()), tile.size(), depth.size(),
                tile_at(col));
    }
    return;
  }
  with_type(args.b.dtype, [&]<class T>(T) HWY_ATTR {
    for (Index k = 0; k < depth.size(); ++k) {
      const T* from = args.b.as<T>() + (depth.begin + k) * args.b.stride() + cols.begin;
      const T* later = k + kRowsAhead < depth.size() ? from + kRowsAhead * args.b.stride() : from;
      for_each_vector({0, cols.size()}, [&](Index i, auto lanes) HWY_ATTR {
        hwy::Prefetch(later + i);
        store(lanes.get(from + i), tile_at(i - i % kTileCols).row(k) + i % kTileCols);
      });
    }
  });
}

HWY_NOINLINE void multiply_tile(const float* a, const float* b, Index depth, Panel c,
                                bool accumulate) {
  Registers<Vec, kTileRows> left;
  Registers<Vec, kTileRows> right;
#pragma GCC unroll 8
  for (Index r = 0; r < kTileRows; ++r) {
    left[r] = right[r] = zeros();
    hwy::Prefetch(c.row(r));
    hwy::Prefetch(c.row(r) + kTileCols - 1);
  }
#pragma GCC unroll 4
  for (Index k = 0; k < depth; ++k) {
    const Vec b_left = load(b + k * kTileCols);
    const Vec b_right = load(b + k * kTileCols + kLanes);
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) {
      const Vec factor = splat(a[r * kRowStride + k]);
      left[r] = hn::MulAdd(factor, b_left, left[r]);
      right[r] = hn::MulAdd(factor, b_right, right[r]);
    }
  }
#pragma GCC unroll 8
  for (Index r = 0; r < kTileRows; ++r) {
    store(accumulate ? left[r] + load(c.row(r)) : left[r], c.row(r));
    store(accumulate ? right[r] + load(c.row(r) + kLanes) : right[r], c.row(r) + kLanes);
  }
}

/// A tile's rows of c across one block, and where their sums build up.
struct Strip {
  Range rows;
  Range cols;
  Panel sums;

  Index first_in(TensorView matrix, Index row) const {
    return (rows.begin + row) * matrix.stride() + cols.begin;
  }
};

void multiply_strip(const Strip& strip, const float* a, const float* b, Index depth,
                    bool accumulate) {
  for (Index col = 0; col < strip.cols.size(); col += kTileCols) {
    const Index width = std::min(kTileCols, strip.cols.size() - col);
    const Panel c{strip.sums.data + col, strip.sums.stride};
    if (width == kTileCols && strip.rows.size() == kTileRows) {
      multiply_tile(a, b + col * depth, depth, c, accumulate);
      continue;
    }
    std::array<float, kTileRows * kTileCols> edge{};
    multiply_tile(a, b + col * depth, depth, {edge.data(), kTileCols}, false);
    for (Index row = 0; row < strip.rows.size(); ++row)
      deposit(&edge[row * kTileCols], {flat_view(c.row(row), DType::fp32, width), accumulate}, 0,
              width);
  }
}

/// Rounds the sums into c, with all that comes after the product.
template <class T>
void finish_strip(const MatmulArgs& args, const Strip& strip, const float* bias) {
  for (Index row = 0; row < strip.rows.size(); ++row) {
    const auto row_in = [&](TensorView matrix) {
      return matrix.is_given() ? matrix.as<T>() + strip.first_in(matrix, row) : nullptr;
    };
    const float* sums = strip.sums.row(row);
    T* c = row_in(args.c);
    // Sums that build up in c itself have started from it.
    const T* start = std::is_same_v<T, float> && args.accumulate ? nullptr : row_in(args.start());
    const T* gelu_input = row_in(args.epilogue.gelu_input);
    T* gelu_output = row_in(args.epilogue.gelu_output);
    for_each_vector({0, strip.cols.size()}, [=](Index i, auto lanes) HWY_ATTR {
      Vec sum = lanes.get(sums + i);
      if (bias != nullptr) sum += lanes.get(bias + i);
      if (start != nullptr) sum += lanes.get(start + i);
      if (gelu_input != nullptr) sum = Gelu::backward(lanes.get(gelu_input + i), sum);
      lanes.put(sum, c + i);
      if (gelu_output != nullptr) lanes.put(Gelu::forward(sum), gelu_output + i);
    });
  }
}

/// Brings what the epilogue will touch into the cache while the strip is multiplied.
void prefetch_epilogue(const Epilogue& epilogue, const Strip& strip) {
  constexpr Index kLine = 64;
  for (const TensorView matrix : {epilogue.addend, epilogue.gelu_input, epilogue.gelu_output}) {
    for (Index row = 0; matrix.is_given() && row < strip.rows.size(); ++row) {
      const auto* first =
          static_cast<const std::uint8_t*>(matrix.address_of(strip.first_in(matrix, row)));
      for (Index at = 0; at < strip.cols.size() * size_of(matrix.dtype); at += kLine)
        hwy::Prefetch(first + at);
    }
  }
}

void multiply_part(const MatmulArgs& args, Range rows, Range cols) {
  auto& scratch = *reinterpret_cast<Scratch*>(thread_scratch(sizeof(Scratch) / sizeof(float)));
  const bool in_place = args.c.dtype == DType::fp32;
  const Panel sums =
      in_place ? panel_of(args.c, rows, cols, nullptr) : Panel{scratch.sums.data(), cols.size()};
  const Epilogue& epilogue = args.epilogue;
  const bool has_finish = !in_place || args.bias.is_given() || epilogue.addend.is_given() ||
                          epilogue.gelu_input.is_given() || epilogue.gelu_output.is_given();
  const Index slabs = std::max<Index>(1, ceil_div(args.depth(), kSlabDepth));

  for (Index slab = 0; slab < slabs; ++slab) {
    const Range depth = piece_of({0, args.depth()}, ceil_div(args.depth(), slabs), slab);
    const bool finishes = has_finish && slab == slabs - 1;
    pack_a(args, rows, depth, scratch);
    for (Index col = 0; col < cols.size(); col += kBlockCols) {
      const Range block = piece_of(cols, kBlockCols, col / kBlockCols);
      pack_b(args, block, depth, scratch);
      const float* bias = args.bias.is_given()
                              ? panel_of(args.bias, {0, 1}, block, scratch.widened.data()).data
                              : nullptr;
      for (Index row = 0; row < rows.size(); row += kTileRows) {
        const Strip strip{
            piece_of(rows, kTileRows, row / kTileRows), block, {sums.row(row) + col, sums.stride}};
        if (finishes) prefetch_epilogue(epilogue, strip);
        multiply_strip(strip, &scratch.a[row * kRowStride], scratch.b.data(), depth.size(),
                       slab > 0 || (in_place && args.accumulate));
        if (finishes)
          with_type(args.c.dtype, [&]<class T>(T) { finish_strip<T>(args, strip, bias); });
      }
    }
  }
}

void matmul_simd(const MatmulArgs& args, int threads) {
  const Range rows{0, args.c.rows};
  const Range cols{0, args.c.cols};
  if (rows.empty() || cols.empty()) return;
  // Each task packs its own operands, which costs least where it is square.
  constexpr Index kLeastEdge = 48;
  Index down = ceil_div(rows.end, kTaskRows);
  Index across = ceil_div(cols.end, kTaskCols);
  while (down * across % threads != 0 && down * across < Index{4} * threads &&
         std::max(rows.end / down, cols.end / across) >= 2 * kLeastEdge) {
    ++(rows.end / down > cols.end / across ? down : across);
  }
  const Index height = round_up(ceil_div(rows.end, down), kTileRows);
  const Index width = round_up(ceil_div(cols.end, across), kTileCols);
  down = ceil_div(rows.end, height);
  parallel_for(threads, down * ceil_div(cols.end, width), [&](Index task) {
    multiply_part(args, piece_of(rows, height, task % down), piece_of(cols, width, task / down));
  });
}

double peak_flops_simd() {
  constexpr Index kDepth = 128;
  constexpr Index kCalls = 200;
  constexpr Index kTrials = 30;
  float* zeros = thread_scratch(kTileRows * kRowStride + (kDepth + kTileRows) * kTileCols);
  float* c = std::fill_n(zeros, kTileRows * kRowStride + kDepth * kTileCols, 0.0F);
  double least = 1;
  for (Index trial = 0; trial < kTrials; ++trial) {
    const Stopwatch clock;
    for (Index call = 0; call < kCalls; ++call)
      multiply_tile(zeros, zeros + kTileRows * kRowStride, kDepth, {c, kTileCols}, false);
    least = std::min(least, clock.seconds());
  }
  return static_cast<double>(2 * kTileRows * kTileCols * kDepth * kCalls) / least;
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(matmul_simd);
HWY_EXPORT(peak_flops_simd);

void matmul(const MatmulArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(matmul_simd)(args, threads);
}

double peak_flops_of_a_core() { return HWY_DYNAMIC_DISPATCH(peak_flops_simd)(); }

}  // namespace lockstep::cpu
#endif
