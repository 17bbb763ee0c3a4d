// The matmul in Goto's manner: a few rows of a stay in the first-level cache, a block of b in the
// second, and a tile of c in registers. Packing turns the operands into words on the way, and a
// strip of c gets its bias and its epilogue while it is in the cache.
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
#include "kernels/cpu/operands-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kTileRows = 6;
constexpr Index kTileCols = 2 * kLanes;
/// In words.
constexpr Index kSlabDepth = 384;
constexpr Index kBlockCols = 192;
constexpr Index kTaskRows = 172 * kTileRows;
constexpr Index kTaskCols = 8 * kBlockCols;
/// Of packed rows. A power of two apart, they would compete for the same sets of the cache.
constexpr Index kRowStride = kSlabDepth + 16;
/// How many rows of words are transposed at a time.
constexpr Index kBand = 32;
constexpr Index kBandStride = round_up(kTaskRows, kLanes);

struct Scratch {
  std::array<float, kTaskRows * kRowStride> a;
  /// Tile by tile, each with its columns side by side at every depth.
  std::array<float, kSlabDepth * kBlockCols> b;
  std::array<float, std::max(kBand* kBandStride, kTileCols* kRowStride)> staged;
  /// For a c of 16 bits.
  std::array<float, kTaskRows * kTaskCols> sums;
  std::array<float, std::max(kBandStride, kTaskCols)> bias_grad;
};

TensorView part_of(TensorView matrix, Range down, Range across) {
  return matrix.row_range(down).column_range(across);
}

/// One task's share of c. Those on the first row or column of tasks also sum the bias's gradient,
/// from each piece of the operand that packing has just brought into the cache.
struct Part {
  const MatmulArgs& args;
  Packer packer;
  Range rows;
  Range cols;
  Scratch& scratch;

  bool sums_bias_grad_from(BiasGradient::Source source) const {
    return args.bias_grad.slot.view.is_given() && args.bias_grad.source == source &&
           (source == BiasGradient::Source::a ? cols : rows).begin == 0;
  }

  void pack_a(Range depth) const {
    const Panel packed{scratch.a.data(), kRowStride};
    const Index band_depth = kBand * packer.depth_per_word();
    for (Index index = 0; args.transpose_a && index < ceil_div(depth.size(), band_depth); ++index) {
      const TensorView band = part_of(args.a, piece_of(depth, band_depth, index), rows);
      transpose(packer.down(band, {scratch.staged.data(), kBandStride}), packer.words(band.rows),
                rows.size(), {packed.data + index * kBand, kRowStride});
      if (sums_bias_grad_from(BiasGradient::Source::a)) add_rows(band, scratch.bias_grad.data());
    }
    if (!args.transpose_a) packer.pack_along(part_of(args.a, rows, depth), packed);
    std::fill(packed.row(rows.size()), packed.row(round_up(rows.size(), kTileRows)), 0.0F);
  }

  void pack_b(Range block, Range depth) const {
    const Index words = packer.words(depth.size());
    const auto tile_at = [tiles = scratch.b.data(), words](Index col) {
      return Panel{tiles + col * words, kTileCols};
    };
    if (const Index whole = block.size() / kTileCols * kTileCols; whole < block.size())
      std::fill_n(tile_at(whole).data, words * kTileCols, 0.0F);
    if (args.transpose_b) {
      for (Index col = 0; col < block.size(); col += kTileCols) {
        const TensorView tile = part_of(args.b, piece_of(block, kTileCols, col / kTileCols), depth);
        transpose(packer.along(tile, {scratch.staged.data(), kRowStride}), tile.rows, words,
                  tile_at(col));
      }
      return;
    }
    const TensorView source = part_of(args.b, depth, block);
    packer.pack_down(source, [=](Vec packed, Index k, Index col) HWY_ATTR {
      store(packed, tile_at(col - col % kTileCols).row(k) + col % kTileCols);
    });
    if (sums_bias_grad_from(BiasGradient::Source::b))
      add_rows(source, scratch.bias_grad.data() + block.begin - cols.begin);
  }

  /// The elements of the bias's gradient that it sums.
  Range bias_grad_range() const {
    if (!sums_bias_grad_from(args.bias_grad.source)) return {};
    return args.bias_grad.source == BiasGradient::Source::a ? rows : cols;
  }
};

template <class Multiplier>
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
      left[r] = Multiplier::step(factor, b_left, left[r]);
      right[r] = Multiplier::step(factor, b_right, right[r]);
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

void multiply_tile_emulated(const float* a, const float* b, Index depth, Panel c, bool accumulate) {
  std::array<float, kTileRows * kTileCols> sums{};
  {
    [[maybe_unused]] const FlushSubnormals flushing;
    multiply_tile<EmulatedDotOfPairs>(a, b, depth, {sums.data(), kTileCols}, false);
  }
  for (Index row = 0; row < kTileRows; ++row)
    deposit(&sums[row * kTileCols], {c.from_row(row).view(1, kTileCols), accumulate}, 0, kTileCols);
}

auto tile_for(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::emulated_bf16_pairs) return multiply_tile_emulated;
  if (arithmetic == Arithmetic::bf16_pairs) return multiply_tile<DotOfPairs>;
  return multiply_tile<MultiplyAdd>;
}

void multiply_strip(const Strip& strip, const float* a, const float* b, Index depth,
                    bool accumulate, Arithmetic arithmetic, bool upper_only) {
  const auto multiply = tile_for(arithmetic);
  const Index below = upper_only ? std::max<Index>(0, strip.rows.begin - strip.cols.begin) : 0;
  for (Index col = below / kTileCols * kTileCols; col < strip.cols.size(); col += kTileCols) {
    const Index width = std::min(kTileCols, strip.cols.size() - col);
    const Panel c{strip.sums.data + col, strip.sums.stride};
    if (width == kTileCols && strip.rows.size() == kTileRows) {
      multiply(a, b + col * depth, depth, c, accumulate);
      continue;
    }
    std::array<float, kTileRows * kTileCols> edge{};
    multiply(a, b + col * depth, depth, {edge.data(), kTileCols}, false);
    for (Index row = 0; row < strip.rows.size(); ++row)
      deposit(&edge[row * kTileCols], {flat_view(c.row(row), DType::fp32, width), accumulate}, 0,
              width);
  }
}

bool needs_finish(const MatmulArgs& args) {
  const Epilogue& epilogue = args.epilogue;
  return args.c.dtype != DType::fp32 || args.bias.is_given() || epilogue.addend.is_given() ||
         epilogue.gelu_input.is_given() || epilogue.gelu_output.is_given();
}

/// Rounds the sums into c, with all that comes after the matmul.
template <class T>
void finish_strip(const MatmulArgs& args, const Strip& strip, const float* bias) {
  for (Index row = 0; row < strip.rows.size(); ++row) {
    const auto row_in = [&](TensorView matrix) {
      return matrix.is_given() ? matrix.as<T>() + strip.first_in(matrix, row) : nullptr;
    };
    const float* sums = strip.sums.row(row);
    T* c = args.c.as<T>() + strip.first_in(args.c, row);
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
      if (gelu_output != nullptr) lanes.put(Gelu::forward(rounded_to<T>(sum)), gelu_output + i);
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

/// Within the part. Blocks that lie wholly below the diagonal may be left out.
Index first_col_of(const Part& part) {
  const Index below = part.args.upper_only ? part.rows.begin - part.cols.begin : 0;
  if (below >= part.cols.size()) return part.cols.size();
  return std::max<Index>(0, below) / kBlockCols * kBlockCols;
}

void multiply_part(const Part& part) {
  const auto& [args, packer, rows, cols, scratch] = part;
  const bool in_place = args.c.dtype == DType::fp32;
  const Panel sums = in_place ? Panel{part_of(args.c, rows, cols).as<float>(), args.c.stride()}
                              : Panel{scratch.sums.data(), cols.size()};
  const bool has_finish = needs_finish(args);
  const Index words = packer.words(args.depth());
  const Index slabs = std::max<Index>(1, ceil_div(words, kSlabDepth));
  const Index slab_depth = ceil_div(words, slabs) * packer.depth_per_word();
  const Range bias_grads = part.bias_grad_range();
  std::fill_n(scratch.bias_grad.data(), round_up(bias_grads.size(), kLanes), 0.0F);

  for (Index slab = 0; slab < slabs; ++slab) {
    const Range depth = piece_of({0, args.depth()}, slab_depth, slab);
    const bool finishes = has_finish && slab == slabs - 1;
    const bool accumulates = slab > 0 || (in_place && args.accumulate);
    part.pack_a(depth);
    for (Index col = first_col_of(part); col < cols.size(); col += kBlockCols) {
      const Range block = piece_of(cols, kBlockCols, col / kBlockCols);
      part.pack_b(block, depth);
      float* bias = args.bias.is_given() ? scratch.staged.data() : nullptr;
      if (bias != nullptr) widen(args.bias, block.begin, block.size(), bias);
      for (Index row = 0; row < rows.size(); row += kTileRows) {
        const Strip strip{
            piece_of(rows, kTileRows, row / kTileRows), block, {sums.row(row) + col, sums.stride}};
        if (finishes) prefetch_epilogue(args.epilogue, strip);
        multiply_strip(strip, &scratch.a[row * kRowStride], scratch.b.data(),
                       packer.words(depth.size()), accumulates, packer.arithmetic(),
                       args.upper_only);
        if (finishes)
          with_type(args.c.dtype, [&]<class T>(T) { finish_strip<T>(part.args, strip, bias); });
      }
    }
  }
  if (!bias_grads.empty())
    deposit(scratch.bias_grad.data(), args.bias_grad.slot, bias_grads.begin, bias_grads.size());
}

void matmul_simd(const MatmulArgs& args, Arithmetic arithmetic, int threads) {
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
    multiply_part({args, Packer(arithmetic), piece_of(rows, height, task % down),
                   piece_of(cols, width, task / down),
                   *reinterpret_cast<Scratch*>(thread_scratch(sizeof(Scratch) / sizeof(float)))});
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
      multiply_tile<MultiplyAdd>(zeros, zeros + kTileRows * kRowStride, kDepth, {c, kTileCols},
                                 false);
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

void matmul(const MatmulArgs& args, Arithmetic arithmetic, int threads) {
  HWY_DYNAMIC_DISPATCH(matmul_simd)(args, arithmetic, threads);
}

double peak_flops_of_a_core() { return HWY_DYNAMIC_DISPATCH(peak_flops_simd)(); }

}  // namespace lockstep::cpu
#endif
