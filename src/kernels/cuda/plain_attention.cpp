#include "kernels/cuda/plain_attention.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {
namespace {

/// A row per token, in which so many neighbouring heads share each place.
struct TokenRows {
  TensorView view;
  Index group_size = 1;
};

TokenRows part_of(TensorView qkv, const AttentionArgs& args, AttentionArgs::Part part) {
  return {qkv.column_range(args.columns_of(part)),
          part == AttentionArgs::query ? 1 : args.group_size()};
}

/// Some heads at work. A view is of the first head's matrix, and the other heads' follow it.
class HeadBatch {
 public:
  /// What backward takes of each kind, with room to align.
  static Index scratch_size(Index seq_len, Index head_size) {
    return 2 * aligned(seq_len * seq_len) + 5 * aligned(seq_len * head_size);
  }

  HeadBatch(const HeadRange& range, float* scratch, CublasLt& cublas, CudaStream& stream)
      : range_(range), scratch_(scratch), cublas_(cublas), stream_(stream) {}

  TensorView vectors() { return take(range_.head_size); }
  TensorView squares() { return take(range_.seq_len); }
  /// All the heads' matrices as one.
  TensorView stacked(TensorView first) const {
    return {first.data, first.dtype, first.rows * range_.heads.size(), first.cols};
  }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(range_.head_size)); }

  TensorView split(const TokenRows& tokens) {
    const TensorView heads = vectors();
    split_heads(range_among(tokens), tokens.view, heads.as<float>(), stream_);
    return heads;
  }

  void multiply(const MatmulArgs& args, float scale = 1) const {
    cublas_.multiply(args, stream_, {range_.heads.size(), scale});
  }

  /// Multiplies, and puts the result among the `tokens`.
  void multiply_into(const TokenRows& tokens, const MatmulArgs& args, float scale = 1) const {
    multiply(args, scale);
    merge_heads(range_among(tokens), args.c.as<float>(), tokens.view, stream_);
  }

  TensorView probabilities(TensorView queries, TensorView keys, const AttentionArgs& args) {
    const TensorView scores = squares();
    multiply({.a = queries, .b = keys, .transpose_b = true, .c = scores}, score_scale());
    causal_softmax(range_, without_host_memory(args), stacked(scores), stream_);
    return scores;
  }

  void apply_dropout(TensorView scores, const DropoutMask& mask) const {
    if (mask.is_on()) drop_scores(range_, mask, stacked(scores), stream_);
  }

 private:
  static Index aligned(Index elements) { return round_up(elements, 64); }

  HeadRange range_among(const TokenRows& tokens) const {
    HeadRange range = range_;
    range.group_size = tokens.group_size;
    return range;
  }

  TensorView take(Index cols) {
    const TensorView first{scratch_, DType::fp32, range_.seq_len, cols};
    scratch_ += aligned(first.size()) * range_.heads.size();
    return first;
  }

  HeadRange range_;
  float* scratch_;
  CublasLt& cublas_;
  CudaStream& stream_;
};

template <class Work>
void for_each_batch(const AttentionArgs& args, Index scratch_elements, CublasLt& cublas,
                    CudaStream& stream, const Work& work) {
  const Index head_size = args.head_size();
  const Range all{0, args.output.rows / args.seq_len * args.heads};
  const Index per_head = HeadBatch::scratch_size(args.seq_len, head_size);
  const Index fitting = std::min(scratch_elements / per_head, all.size());
  const Index at_once = std::max<Index>(1, fitting / args.group_size()) * args.group_size();
  auto* scratch = stream.scratch<float>(at_once * per_head);
  for (Index index = 0; index < ceil_div(all.size(), at_once); ++index) {
    HeadBatch batch({args.seq_len, args.heads, head_size, piece_of(all, at_once, index)}, scratch,
                    cublas, stream);
    work(batch);
  }
}

}  // namespace

void PlainAttention::forward(const AttentionArgs& args, CudaStream& stream) const {
  for_each_batch(args, scratch_elements_, cublas_, stream, [&](HeadBatch& batch) {
    const TensorView queries = batch.split(part_of(args.qkv, args, AttentionArgs::query));
    const TensorView keys = batch.split(part_of(args.qkv, args, AttentionArgs::key));
    const TensorView values = batch.split(part_of(args.qkv, args, AttentionArgs::value));
    const TensorView probabilities = batch.probabilities(queries, keys, args);
    batch.apply_dropout(probabilities, args.dropout);
    batch.multiply_into({args.output}, {.a = probabilities, .b = values, .c = batch.vectors()});
  });
}

void PlainAttention::backward(const AttentionBackwardArgs& args, CudaStream& stream) const {
  for_each_batch(args.forward, scratch_elements_, cublas_, stream, [&](HeadBatch& batch) {
    const TensorView queries =
        batch.split(part_of(args.forward.qkv, args.forward, AttentionArgs::query));
    const TensorView keys =
        batch.split(part_of(args.forward.qkv, args.forward, AttentionArgs::key));
    const TensorView values =
        batch.split(part_of(args.forward.qkv, args.forward, AttentionArgs::value));
    const TensorView output_grad = batch.split({args.output_grad});
    const TensorView probabilities = batch.probabilities(queries, keys, args.forward);

    const TensorView score_grads = batch.squares();
    batch.multiply({.a = output_grad, .b = values, .transpose_b = true, .c = score_grads});
    batch.apply_dropout(score_grads, args.forward.dropout);
    causal_softmax_backward(batch.stacked(probabilities), score_grads.as<float>(), stream);
    batch.apply_dropout(probabilities, args.forward.dropout);

    const TensorView grad = batch.vectors();
    batch.multiply_into(part_of(args.qkv_grad, args.forward, AttentionArgs::query),
                        {.a = score_grads, .b = keys, .c = grad}, batch.score_scale());
    batch.multiply_into(part_of(args.qkv_grad, args.forward, AttentionArgs::key),
                        {.a = score_grads, .transpose_a = true, .b = queries, .c = grad},
                        batch.score_scale());
    batch.multiply_into(part_of(args.qkv_grad, args.forward, AttentionArgs::value),
                        {.a = probabilities, .transpose_a = true, .b = output_grad, .c = grad});
  });
}

}  // namespace lockstep::cuda
