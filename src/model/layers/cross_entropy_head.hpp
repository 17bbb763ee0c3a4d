#pragma once

#include "model/layers/layer.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// Logits and their cross-entropy against the batch's targets. The loss goes to the context's
/// tally, so the layer has no output, and backward takes no gradient.
///
/// A batch's logits can outweigh the whole model, so they exist one chunk at a time. A training
/// forward pass finds each chunk's gradients while it has the chunk, and backward hands them over.
class CrossEntropyHead final : public Layer {
 public:
  /// `table` is [vocabulary, width], and gets its padding here.
  CrossEntropyHead(ParamList& params, ParamId table);

  /// The vocabulary as the matmuls see it, since they run at full speed only on aligned extents.
  /// The table's further rows are zeros, and so are their logits and those logits' gradients.
  static Index padded(Index vocabulary) { return round_up(vocabulary, 64); }
  /// Of the fewest chunks that keep to `logit_elements`, which are as even as can be.
  static Index chunk_rows(Index vocabulary, Index logit_elements, Index most_tokens);

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  void prefetch(const ForwardContext& context) const override { context.prefetch(table_); }

  /// For some rows of its input, at most a chunk's worth.
  Activation logits(const ForwardContext& context, TensorView input) const;

 private:
  Index chunk_rows(const ForwardContext& context) const;

  ParamId table_;
  Activation input_grad_;
};

}  // namespace lockstep
