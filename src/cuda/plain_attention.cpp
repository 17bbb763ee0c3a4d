#include "cuda/plain_attention.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/kernels/kernels.hpp"

namespace lockstep::cuda {
namespace {

enum class Part : std::uint8_t { queries, keys, values };

TensorView part_of(TensorView qkv, Part part) {
  return qkv.column_range(piece_of({0, qkv.cols}, qkv.cols / 3, static_cast<Index>(part)));
}

/// Some heads at work. A view is of the first head's matrix, and the other heads' follow it.
class HeadGroup {
 public:
  /// What backward takes of each kind, with room to align.
  static Index scratch_size(Index seq_len, Index head_size) {
    return 2 * aligned(seq_len * seq_len) + 5 * aligned(seq_len * head_size);
  }

  HeadGroup(const HeadRange& range, float* scratch, CublasLt& cublas, CudaStream& stream)
      : range_(range), scratch_(scratch), cublas_(cublas), stream_(stream) {}

  TensorView vectors() { return take(range_.head_size); }
  TensorView squares() { return take(range_.seq_len); }
  /// All the heads' matrices as one.
  TensorView stacked(TensorView first) const {
    return {first.data, first.dtype, first.rows * range_.heads.size(), first.cols};
  }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(range_.head_size)); }

  TensorView split(TensorView tokens) {
    const TensorView heads = vectors();
    split_heads(range_, tokens, heads.as<float>(), stream_);
    return heads;
  }

  void multiply(const MatmulArgs& args, float scale = 1) const {
    cublas_.multiply(args, stream_, {range_.heads.size(), scale});
  }

  /// Multiplies, and puts the result among the `tokens`.
  void multiply_into(TensorView tokens, const MatmulArgs& args, float scale = 1) const {
    multiply(args, scale);
    merge_heads(range_, args.c.as<float>(), tokens, stream_);
  }

  TensorView probabilities(TensorView queries, TensorView keys) {
    const TensorView scores = squares();
    multiply({.a = queries, .b = keys, .transpose_b = true, .c = scores}, score_scale());
    causal_softmax(stacked(scores), stream_);
    return scores;
  }

 private:
  static Index aligned(Index elements) { return round_up(elements, 64); }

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
void for_each_group(const AttentionArgs& args, Index scratch_elements, CublasLt& cublas,
                    CudaStream& stream, const Work& work) {
  const Index head_size = args.output.cols / args.heads;
  const Range all{0, args.output.rows / args.seq_len * args.heads};
  const Index per_head = HeadGroup::scratch_size(args.seq_len, head_size);
  const Index at_once = std::max<Index>(1, std::min(scratch_elements / per_head, all.size()));
  auto* scratch = stream.scratch<float>(at_once * per_head);
  for (Index index = 0; index < ceil_div(all.size(), at_once); ++index) {
    HeadGroup group({args.seq_len, args.heads, head_size, piece_of(all, at_once, index)}, scratch,
                    cublas, stream);
    work(group);
  }
}

}  // namespace

void PlainAttention::forward(const AttentionArgs& args, CudaStream& stream) const {
  for_each_group(args, scratch_elements_, cublas_, stream, [&](HeadGroup& group) {
    const TensorView queries = group.split(part_of(args.qkv, Part::queries));
    const TensorView keys = group.split(part_of(args.qkv, Part::keys));
    const TensorView values = group.split(part_of(args.qkv, Part::values));
    const TensorView probabilities = group.probabilities(queries, keys);
    group.multiply_into(args.output, {.a = probabilities, .b = values, .c = group.vectors()});
  });
}

void PlainAttention::backward(const AttentionBackwardArgs& args, CudaStream& stream) const {
  for_each_group(args.forward, scratch_elements_, cublas_, stream, [&](HeadGroup& group) {
    const TensorView queries = group.split(part_of(args.forward.qkv, Part::queries));
    const TensorView keys = group.split(part_of(args.forward.qkv, Part::keys));
    const TensorView values = group.split(part_of(args.forward.qkv, Part::values));
    const TensorView output_grad = group.split(args.output_grad);
    const TensorView probabilities = group.probabilities(queries, keys);

    const TensorView score_grads = group.squares();
    group.multiply({.a = output_grad, .b = values, .transpose_b = true, .c = score_grads});
    causal_softmax_backward(group.stacked(probabilities), score_grads.as<float>(), stream);

    const TensorView grad = group.vectors();
    group.multiply_into(part_of(args.qkv_grad, Part::queries),
                        {.a = score_grads, .b = keys, .c = grad}, group.score_scale());
    group.multiply_into(part_of(args.qkv_grad, Part::keys),
                        {.a = score_grads, .transpose_a = true, .b = queries, .c = grad},
                        group.score_scale());
    group.multiply_into(part_of(args.qkv_grad, Part::values),
                        {.a = probabilities, .transpose_a = true, .b = output_grad, .c = grad});
  });
}

}  // namespace lockstep::cuda
