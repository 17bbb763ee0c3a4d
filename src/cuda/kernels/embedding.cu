// What tells a model of tokens and their positions: tables, and rotations.

#include "cuda/kernels/kernels.hpp"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace lockstep::cuda {
namespace {

__global__ void embed_kernel(EmbedArgs args) {
  const Index width = args.output.cols;
  const PackInGrid pack(thread_in_grid(), width);
  if (pack.row >= args.output.rows) return;
  const bool aligned = are_aligned(args.token_table, args.position_table, args.output);
  on_pack<kWidePack>(pack.col, width, aligned, [&](auto lanes) {
    Pack<kWidePack> sum = lanes.get(args.token_table, args.tokens[pack.row] * width + pack.col);
    if (args.position_table.is_given())
      lanes.add_to(sum, lanes.get(args.position_table, pack.row % args.seq_len * width + pack.col));
    lanes.put(sum, args.output, pack.row * width + pack.col);
  });
}

/// Sorts the rows by token, and keeps their order among equals. A warp finds its row's place by
/// counting those that go before it: quadratic, but on a list that fits the first-level cache.
__global__ void sort_rows_kernel(const Token* tokens, Index rows, Index* sorted) {
  const Index row = warp_in_grid();
  if (row >= rows) return;
  const Token token = tokens[row];
  Index ahead = 0;
  for (Index other = lane(); other < rows; other += kWarpSize) {
    if (tokens[other] < token || (tokens[other] == token && other < row)) ++ahead;
  }
  ahead = across_warp<Sum>(ahead);
  if (lane() == 0) sorted[ahead] = row;
}

/// The rows in the order of their tokens, cut into bands. A common token's rows span many bands,
/// which are summed side by side.
struct SortedRows {
  static constexpr Index kBand = 32;

  EmbedBackwardArgs args;
  const Index* sorted;
  /// By band, in fp32: the sum of its rows that have its first token.
  TensorView band_sums;

  __device__ bool has(Index place, Token token) const {
    return place >= 0 && place < args.output_grad.rows && args.tokens[sorted[place]] == token;
  }

  /// From `place` to the end of its token or its band.
  template <class Lanes>
  __device__ Pack<kWidePack> sum_from(Index place, Index col, Lanes lanes) const {
    const Token token = args.tokens[sorted[place]];
    Pack<kWidePack> sum{};
    for (const Index end = round_up(place + 1, kBand); place < end && has(place, token); ++place) {
      lanes.add_to(sum, lanes.get(args.output_grad, sorted[place] * args.output_grad.cols + col));
    }
    return sum;
  }
};

__global__ void sum_band_heads_kernel(SortedRows rows) {
  const TensorView grads = rows.args.output_grad;
  const PackInGrid pack(thread_in_grid(), grads.cols);
  if (pack.row >= rows.band_sums.rows) return;
  on_pack<kWidePack>(pack.col, grads.cols, are_aligned(grads, rows.band_sums), [&](auto lanes) {
    lanes.put(rows.sum_from(pack.row * SortedRows::kBand, pack.col, lanes), rows.band_sums,
              pack.row * grads.cols + pack.col);
  });
}

/// The threads of a token's first place finish its sum: one writer, one order and one rounding.
__global__ void sum_by_token_kernel(SortedRows rows) {
  const TensorView grads = rows.args.output_grad;
  const GradientSlot table = rows.args.token_table_grad;
  const PackInGrid pack(thread_in_grid(), grads.cols);
  if (pack.row >= grads.rows) return;
  const Token token = rows.args.tokens[rows.sorted[pack.row]];
  if (rows.has(pack.row - 1, token) || token == rows.args.padding_token) return;

  on_pack<kWidePack>(pack.col, grads.cols, are_aligned(grads, rows.band_sums, table.view),
                     [&](auto lanes) {
                       Pack<kWidePack> sum = rows.sum_from(pack.row, pack.col, lanes);
                       for (Index band = pack.row / SortedRows::kBand + 1;
                            rows.has(band * SortedRows::kBand, token); ++band) {
                         lanes.add_to(sum, lanes.get(rows.band_sums, band * grads.cols + pack.col));
                       }
                       lanes.deposit(sum, table, token * grads.cols + pack.col);
                     });
}

/// A thread takes a pack from each half of one head.
__global__ void rotate_kernel(RotateArgs args) {
  const Index half = args.angles.cols / 2;
  const Index heads = args.vectors.cols / args.angles.cols;
  const PackInGrid pack(thread_in_grid(), half);
  const Index row = pack.row / heads;
  if (row >= args.vectors.rows) return;
  const Index at = row * args.vectors.stride() + pack.row % heads * 2 * half + pack.col;
  const float* angles = args.angles.as<float>() + row % args.seq_len * 2 * half + pack.col;
  const bool aligned = are_aligned(args.vectors, args.angles) && half % kWidePack == 0;
  on_pack<kWidePack>(pack.col, half, aligned, [&](auto lanes) {
    const Pack<kWidePack> cosines = lanes.get(angles);
    const Pack<kWidePack> sines = lanes.get(angles + half);
    Pack<kWidePack> xs = lanes.get(args.vectors, at);
    Pack<kWidePack> ys = lanes.get(args.vectors, at + half);
#pragma unroll
    for (int i = 0; i < kWidePack; ++i) {
      const float sine = args.backward ? -sines[i] : sines[i];
      const float x = xs[i];
      xs[i] = fmaf(-ys[i], sine, x * cosines[i]);
      ys[i] = fmaf(x, sine, ys[i] * cosines[i]);
    }
    lanes.put(xs, args.vectors, at);
    lanes.put(ys, args.vectors, at + half);
  });
}

}  // namespace

void rotate(const RotateArgs& args, CudaStream& stream) {
  const Index heads = args.vectors.size() / args.angles.cols;
  launch_threads<rotate_kernel>(stream, PackInGrid::count(heads, args.angles.cols / 2), args);
}

void embed(const EmbedArgs& args, CudaStream& stream) {
  launch_threads<embed_kernel>(stream, PackInGrid::count(args.output.rows, args.output.cols), args);
}

void embed_backward(const EmbedBackwardArgs& args, CudaStream& stream) {
  for (const GradientSlot& table : {args.token_table_grad, args.position_table_grad}) {
    if (table.view.is_given() && !table.accumulate)
      stream.zero(table.view.data, table.view.bytes());
  }
  const TensorView grads = args.output_grad;
  TensorView band_sums{nullptr, DType::fp32, ceil_div(grads.rows, SortedRows::kBand), grads.cols};
  const Index sorted_size = round_up(grads.rows, kWidePack);
  auto* sorted = stream.scratch<Index>(sorted_size + ceil_div(band_sums.bytes(), sizeof(Index)));
  band_sums.data = sorted + sorted_size;
  const SortedRows rows{args, sorted, band_sums};
  launch_warps<sort_rows_kernel>(stream, grads.rows, args.tokens, grads.rows, sorted);
  launch_threads<sum_band_heads_kernel>(stream, PackInGrid::count(band_sums.rows, grads.cols),
                                        rows);
  launch_threads<sum_by_token_kernel>(stream, PackInGrid::count(grads.rows, grads.cols), rows);

  if (!args.position_table_grad.view.is_given()) return;
  const TensorView sequences{grads.data, grads.dtype, grads.rows / args.seq_len,
                             args.seq_len * grads.cols};
  sum_rows(sequences, args.position_table_grad, stream);
}

}  // namespace lockstep::cuda
