// What tells a model of tokens and their positions: tables, and rotations.

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/radix_sort.hpp"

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
      lanes.add_to(
          sum, lanes.get(args.position_table,
                         args.documents.position_of(pack.row, args.seq_len) * width + pack.col));
    lanes.put(sum, args.output, pack.row * width + pack.col);
  });
}

__global__ void number_rows_kernel(Index* numbers, Index rows) {
  if (thread_in_grid() < rows) numbers[thread_in_grid()] = thread_in_grid();
}

/// The rows in the order of their tokens, cut into bands. A common token's rows span many bands,
/// which are summed side by side.
struct SortedRows {
  static constexpr Index kBand = 32;

  EmbedBackwardArgs args;
  const Token* tokens;
  const Index* sorted;
  /// By band, in fp32: the sum of its rows that have its first token.
  TensorView band_sums;

  __device__ bool has(Index place, Token token) const {
    return place >= 0 && place < args.output_grad.rows && tokens[place] == token;
  }

  /// From `place` to the end of its token or its band.
  template <class Lanes>
  __device__ Pack<kWidePack> sum_from(Index place, Index col, Lanes lanes) const {
    const Token token = tokens[place];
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
  const Token token = rows.tokens[pack.row];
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

/// Their loads are in flight together, and they share the thread's angles.
constexpr int kHeadsPerThread = 4;

/// A thread takes a pack from each half of a few heads.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) rotate_kernel(RotateArgs args) {
  const Index half = args.angles.cols / 2;
  const Index heads = args.vectors.cols / args.angles.cols;
  const Index groups = ceil_div(heads, kHeadsPerThread);
  const PackInGrid pack(thread_in_grid(), half);
  const Index row = pack.row / groups;
  if (row >= args.vectors.rows) return;
  const Index first_head = pack.row % groups * kHeadsPerThread;
  T* vectors =
      args.vectors.as<T>() + row * args.vectors.stride() + first_head * 2 * half + pack.col;
  const float* angles =
      args.angles.as<float>() + args.documents.position_of(row, args.seq_len) * 2 * half + pack.col;
  const bool aligned = are_aligned(args.vectors, args.angles) && half % kWidePack == 0;
  on_pack<kWidePack>(pack.col, half, aligned, [&](auto lanes) {
    std::array<Pack<kWidePack>, kHeadsPerThread> xs{};
    std::array<Pack<kWidePack>, kHeadsPerThread> ys{};
#pragma unroll
    for (int head = 0; head < kHeadsPerThread; ++head) {
      // With no branch: in place of a head past the last, the first is read and dropped.
      const T* from = vectors + (first_head + head < heads ? 2 * half * head : 0);
      xs[head] = lanes.get(from);
      ys[head] = lanes.get(from + half);
    }
    const Pack<kWidePack> cosines = lanes.get(angles);
    const Pack<kWidePack> sines = lanes.get(angles + half);
#pragma unroll
    for (int head = 0; head < kHeadsPerThread; ++head) {
      if (first_head + head >= heads) continue;
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) {
        const float sine = args.backward ? -sines[i] : sines[i];
        const float x = xs[head][i];
        xs[head][i] = fmaf(-ys[head][i], sine, x * cosines[i]);
        ys[head][i] = fmaf(x, sine, ys[head][i] * cosines[i]);
      }
      lanes.put(xs[head], vectors + 2 * half * head);
      lanes.put(ys[head], vectors + 2 * half * head + half);
    }
  });
}

/// Sorts the rows in the stream's scratch memory, which also gets room for the bands' sums.
SortedRows sort_rows(const EmbedBackwardArgs& args, CudaStream& stream) {
  const TensorView grads = args.output_grad;
  TensorView band_sums{nullptr, DType::fp32, ceil_div(grads.rows, SortedRows::kBand), grads.cols};
  RadixSort sort{
      .keys = args.tokens, .count = grads.rows, .key_limit = args.token_table_grad.view.rows};
  const auto aligned = [](Index bytes) { return round_up(bytes, 256); };
  const Index list_bytes = aligned(bytes_of<Index>(grads.rows));
  const Index workspace_bytes = radix_sort_workspace_bytes(sort);
  auto* scratch =
      stream.scratch<std::byte>(3 * list_bytes + aligned(band_sums.bytes()) + workspace_bytes);
  auto* numbers = reinterpret_cast<Index*>(scratch);
  sort.values = numbers;
  sort.sorted_values = reinterpret_cast<Index*>(scratch + list_bytes);
  sort.sorted_keys = reinterpret_cast<Token*>(scratch + 2 * list_bytes);
  band_sums.data = scratch + 3 * list_bytes;

  launch_threads<number_rows_kernel>(stream, grads.rows, numbers, grads.rows);
  radix_sort(sort, band_sums.as<std::byte>() + aligned(band_sums.bytes()), workspace_bytes, stream);
  return {args, sort.sorted_keys, sort.sorted_values, band_sums};
}

void add_to_token_table(const EmbedBackwardArgs& args, CudaStream& stream) {
  const TensorView grads = args.output_grad;
  const SortedRows rows = sort_rows(args, stream);
  launch_threads<sum_band_heads_kernel>(stream, PackInGrid::count(rows.band_sums.rows, grads.cols),
                                        rows);
  launch_threads<sum_by_token_kernel>(stream, PackInGrid::count(grads.rows, grads.cols), rows);
}

}  // namespace

void rotate(const RotateArgs& args, CudaStream& stream) {
  const Index groups = ceil_div(args.vectors.cols / args.angles.cols, kHeadsPerThread);
  with_type(args.vectors.dtype, [&]<class T>(T) {
    launch_threads<rotate_kernel<T>>(
        stream, PackInGrid::count(args.vectors.rows * groups, args.angles.cols / 2), args);
  });
}

void embed(const EmbedArgs& args, CudaStream& stream) {
  launch_threads<embed_kernel>(stream, PackInGrid::count(args.output.rows, args.output.cols), args);
}

void embed_backward(const EmbedBackwardArgs& args, CudaStream& stream) {
  for (const GradientSlot& table : {args.token_table_grad, args.position_table_grad}) {
    if (table.view.is_given() && !table.accumulate)
      stream.zero(table.view.data, table.view.bytes());
  }
  add_to_token_table(args, stream);

  if (!args.position_table_grad.view.is_given()) return;
  const TensorView grads = args.output_grad;
  if (args.documents.are_packed())  // Positions then recur as irregularly as tokens.
    return add_to_token_table(
        {args.documents.positions, args.seq_len, grads, args.position_table_grad, {}}, stream);
  const TensorView sequences{grads.data, grads.dtype, grads.rows / args.seq_len,
                             args.seq_len * grads.cols};
  sum_rows(sequences, args.position_table_grad, stream);
}

}  // namespace lockstep::cuda
