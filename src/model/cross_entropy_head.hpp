#pragma once

#include "model/layer.hpp"

namespace lockstep {

/// Logits and their cross-entropy against the batch's targets. The loss goes to the pass's tally,
/// so the layer has no output, and backward takes no gradient.
///
/// A batch's logits can outweigh the whole model, so they exist one chunk at a time. A training
/// forward pass finds each chunk's gradients while it has the chunk, and backward hands them over.
class CrossEntropyHead final : public Layer {
 public:
  static constexpr Index kChunkElements = Index{1} << 24;

  /// `table` is [vocabulary, width].
  explicit CrossEntropyHead(ParamId table, Index chunk_elements = kChunkElements)
      : table_(table), chunk_elements_(chunk_elements) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

  /// For some rows of its input, at most a chunk's worth.
  Activation logits(const Pass& pass, TensorView input) const;

 private:
  Index chunk_rows(const Pass& pass) const;

  ParamId table_;
  Index chunk_elements_;
  Activation input_grad_;
};

}  // namespace lockstep
