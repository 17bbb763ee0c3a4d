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

/// The threads of a token's first place sum all its rows: one writer, one order and one rounding.
__global__ void sum_by_token_kernel(EmbedBackwardArgs args, const Index* sorted) {
  const TensorView grads = args.output_grad;
  const PackInGrid pack(thread_in_grid(), grads.cols);
  if (pack.row >= grads.rows) return;
  const Token token = args.tokens[sorted[pack.row]];
  if (pack.row > 0 && args.tokens[sorted[pack.row - 1]] == token) return;

  on_pack<kWidePack>(pack.col, grads.cols, are_aligned(grads, args.token_table_grad.view),
                     [&](auto lanes) {
                       Pack<kWidePack> sum{};
                       for (Index place = pack.row;
                            place < grads.rows && args.tokens[sorted[place]] == token; ++place) {
                         lanes.add_to(sum, lanes.get(grads, sorted[place] * grads.cols + pack.col));
                       }
                       lanes.deposit(sum, args.token_table_grad, token * grads.cols + pack.col);
                     });
}

}  // namespace

void embed(const EmbedArgs& args, CudaStream& stream) {
  launch_threads<embed_kernel>(stream, PackInGrid::count(args.output.rows, args.output.cols), args);
}

void embed_backward(const EmbedBackwardArgs& args, CudaStream& stream) {
  for (const GradientSlot& table : {args.token_table_grad, args.position_table_grad}) {
    if (!table.accumulate) stream.zero(table.view.data, table.view.bytes());
  }
  const TensorView grads = args.output_grad;
  auto* sorted = stream.scratch<Index>(grads.rows);
  launch_warps<sort_rows_kernel>(stream, grads.rows, args.tokens, grads.rows, sorted);
  launch_threads<sum_by_token_kernel>(stream, PackInGrid::count(grads.rows, grads.cols), args,
                                      sorted);

  const TensorView sequences{grads.data, grads.dtype, grads.rows / args.seq_len,
                             args.seq_len * grads.cols};
  sum_rows(sequences, args.position_table_grad, stream);
}

}  // namespace lockstep::cuda
