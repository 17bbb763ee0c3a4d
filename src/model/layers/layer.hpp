#pragma once

#include <cstdint>

#include "core/param_access.hpp"
#include "kernels/model_ops.hpp"
#include "model/layers/activation.hpp"

namespace lockstep {

/// Sequences of equal length, end to end, in device memory.
struct Batch {
  const Token* tokens = nullptr;
  const Token* targets = nullptr;
  Index sequences = 0;
  Index seq_len = 0;

  Index size() const { return sequences * seq_len; }
};

/// Where the loss goes, and how its gradient is seeded. The pointers are to device memory.
struct Objective {
  LossTally* tally = nullptr;
  /// Given in training only. Backward finds the gradient of the summed loss times this and
  /// `token_weight`.
  const float* loss_scale = nullptr;
  float token_weight = 1;
};

/// What backward computes again, so that forward need not keep it.
enum class Recompute : std::uint8_t {
  nothing,
  /// The outputs of norms and of the activation function, which takes no matmul.
  light,
  /// All but each block's input.
  blocks,
};

/// One trip through the layers: forward, and in training backward too.
struct Pass {
  Stream& stream;
  ModelOps& ops;
  Parameters& parameters;
  ActivationPool& pool;
  DType dtype;
  Batch batch;
  Objective objective;
  bool training;
  /// Activations have room for so many rows, which lets passes of different sizes share them.
  Index most_tokens;
  /// How many logits may exist at a time.
  Index logit_elements;
  Recompute recompute = Recompute::nothing;

  /// A row for each token.
  Activation activation(Index cols) const { return activation(cols, dtype); }
  Activation activation(Index cols, DType type) const {
    return pool.take(type, batch.size(), cols, most_tokens);
  }

  /// `value` if nobody else sees it, or else a copy, to be changed in place.
  Activation writable(Activation value) const;
  /// In training, keeps `value` for backward.
  void keep(Activation& kept, const Activation& value) const {
    if (training) kept = value.recompute ? Activation{value.view, {}, value.recompute} : value;
  }
  /// Whether a cheap layer that keeps `input` should set its output's `recompute`.
  bool may_recompute_from(const Activation& input) const {
    return recompute == Recompute::light && !input.recompute;
  }
  /// Hands over what keep() was given. Throws if no training pass went before.
  Activation restore(Activation& kept) const;
};

/// A layer declares its parameters when it is built, and reaches them only through the pass. Its
/// backward writes and finishes their gradients, and lets go of what forward kept.
class Layer : public Interface {
 public:
  virtual Activation forward(const Pass& pass, Activation input) = 0;
  /// Takes the gradient of the output, and returns that of the input.
  virtual Activation backward(const Pass& pass, Activation output_grad) = 0;

  /// The same, plus `addend`. A layer whose last kernel can add it on the way overrides these.
  virtual Activation forward_plus(const Pass& pass, Activation input, TensorView addend);
  virtual Activation backward_plus(const Pass& pass, Activation output_grad, TensorView addend);
};

}  // namespace lockstep
