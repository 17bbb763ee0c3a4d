// What attention needs beside its matmuls, or beside cuDNN.

#include <cfloat>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {
namespace {

/// Calls move(lanes, place among the tokens, place among the heads) for this thread's pack.
template <class Move>
__device__ void on_head_pack(const HeadRange& range, TensorView tokens, const float* heads,
                             const Move& move) {
  const PackInGrid pack(thread_in_grid(), range.head_size);
  const Index head = range.heads.begin + pack.row / range.seq_len;
  if (head >= range.heads.end) return;
  const Index token = head / range.heads_per_sequence * range.seq_len + pack.row % range.seq_len;
  const Index col = head % range.heads_per_sequence / range.group_size * range.head_size + pack.col;
  const bool aligned = are_aligned(tokens, heads) && range.head_size % kWidePack == 0;
  on_pack<kWidePack>(pack.col, range.head_size, aligned, [&](auto lanes) {
    move(lanes, token * tokens.stride() + col, pack.row * range.head_size + pack.col);
  });
}

__global__ void split_heads_kernel(HeadRange range, TensorView tokens, float* heads) {
  on_head_pack(range, tokens, heads, [&](auto lanes, Index among_tokens, Index among_heads) {
    lanes.put(lanes.get(tokens, among_tokens), heads + among_heads);
  });
}

__global__ void merge_heads_kernel(HeadRange range, const float* heads, TensorView tokens) {
  on_head_pack(range, tokens, heads, [&](auto lanes, Index among_tokens, Index among_heads) {
    const Index matrix = range.seq_len * range.head_size;
    if (among_heads / matrix % range.group_size != 0) return;
    Pack<kWidePack> sum = lanes.get(heads + among_heads);
    for (Index other = 1; other < range.group_size; ++other)
      lanes.add_to(sum, lanes.get(heads + among_heads + other * matrix));
    lanes.put(sum, tokens, among_tokens);
  });
}

/// Of the batch, for a row of the stacked scores.
__device__ Index token_of(const HeadRange& range, Index row) {
  const Index sequence = (range.heads.begin + row / range.seq_len) / range.heads_per_sequence;
  return sequence * range.seq_len + row % range.seq_len;
}

__global__ void causal_softmax_kernel(HeadRange range, AttentionArgs args, TensorView scores) {
  const Index row = warp_in_grid();
  if (row >= scores.rows) return;
  float* values = scores.as<float>() + row * scores.cols;
  const Index seen = row % scores.cols + 1;
  const Index first = seen - 1 - args.reach_of(token_of(range, row));
  // Each lane keeps to its own columns, so that none reads what another has written.
  const Index own = lane() + round_up(first > lane() ? first - lane() : 0, kWarpSize);

  float peak = -FLT_MAX;
  for (Index i = own; i < seen; i += kWarpSize) peak = fmaxf(peak, values[i]);
  peak = across_warp<Greatest>(peak);
  float total = 0;
  for (Index i = own; i < seen; i += kWarpSize) total += expf(values[i] - peak);
  total = across_warp<Sum>(total);
  for (Index i = lane(); i < scores.cols; i += kWarpSize) {
    values[i] = i >= first && i < seen ? expf(values[i] - peak) / total : 0;
  }
}

__global__ void causal_softmax_backward_kernel(TensorView probabilities, float* all_grads) {
  const Index row = warp_in_grid();
  if (row >= probabilities.rows) return;
  const float* shares = probabilities.as<float>() + row * probabilities.cols;
  float* grads = all_grads + row * probabilities.cols;
  const Index seen = row % probabilities.cols + 1;

  float mean = 0;
  for (Index i = lane(); i < seen; i += kWarpSize) mean = fmaf(shares[i], grads[i], mean);
  mean = across_warp<Sum>(mean);
  for (Index i = lane(); i < probabilities.cols; i += kWarpSize) {
    grads[i] = i < seen ? shares[i] * (grads[i] - mean) : 0;
  }
}

__global__ void drop_scores_kernel(HeadRange range, DropoutMask mask, TensorView scores) {
  const Index row = warp_in_grid();
  if (row >= scores.rows) return;
  float* values = scores.as<float>() + row * scores.cols;
  const Index head = (range.heads.begin + row / range.seq_len) % range.heads_per_sequence;
  const std::uint32_t key = mask.key_of(token_of(range, row) * range.heads_per_sequence + head);
  for (Index i = lane(); i <= row % scores.cols; i += kWarpSize)
    values[i] *= mask.keeps(key, i) ? mask.kept_factor() : 0;
}

__global__ void ragged_tables_kernel(RaggedTables tables) {
  const Index entry = thread_in_grid();
  if (entry > tables.entries) return;
  const bool is_used = entry < tables.documents;
  const Index start = tables.starts[is_used ? entry : tables.documents];
#pragma unroll
  for (int kind = 0; kind < 3; ++kind) tables.offsets[kind][entry] = start * tables.widths[kind];
  if (entry < tables.entries)
    tables.lengths[entry] = is_used ? tables.starts[entry + 1] - tables.starts[entry] : 0;
}

Index thread_count(const HeadRange& range) {
  return PackInGrid::count(range.heads.size() * range.seq_len, range.head_size);
}

}  // namespace

void split_heads(const HeadRange& range, TensorView tokens, float* heads, CudaStream& stream) {
  launch_threads<split_heads_kernel>(stream, thread_count(range), range, tokens, heads);
}

void merge_heads(const HeadRange& range, const float* heads, TensorView tokens,
                 CudaStream& stream) {
  launch_threads<merge_heads_kernel>(stream, thread_count(range), range, heads, tokens);
}

void fill_ragged_tables(const RaggedTables& tables, CudaStream& stream) {
  launch_threads<ragged_tables_kernel>(stream, tables.entries + 1, tables);
}

void causal_softmax(const HeadRange& range, const AttentionArgs& args, TensorView scores,
                    CudaStream& stream) {
  launch_warps<causal_softmax_kernel>(stream, scores.rows, range, args, scores);
}

void drop_scores(const HeadRange& range, const DropoutMask& mask, TensorView scores,
                 CudaStream& stream) {
  launch_warps<drop_scores_kernel>(stream, scores.rows, range, mask, scores);
}

void causal_softmax_backward(TensorView probabilities, float* grads, CudaStream& stream) {
  launch_warps<causal_softmax_backward_kernel>(stream, probabilities.rows, probabilities, grads);
}

}  // namespace lockstep::cuda
