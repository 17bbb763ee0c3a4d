#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "core/param_access.hpp"
#include "kernels/model_ops.hpp"
#include "model/layers/activation.hpp"
#include "model/tuning.hpp"

namespace lockstep {

/// Sequences of equal length, end to end, in device memory.
struct Batch {
  const Token* tokens = nullptr;
  const Token* targets = nullptr;
  Index sequences = 0;
  Index seq_len = 0;
  Documents documents{};
  /// How many tokens the run has had before these. Dropout goes by it.
  Index first_token = 0;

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

class Layer;

/// For sampling: what attention has seen of one sequence, which a batch then continues.
struct KeyValueCache {
  Index length = 0;
  std::map<const Layer*, Activation> by_layer{};
};

/// What the layers run on and with, for one micro-batch: forward, and in training backward too.
struct ForwardContext {
  Stream& stream;
  ModelOps& ops;
  ParamAccess& parameters;
  ActivationPool& pool;
  DType dtype;
  Batch batch;
  Objective objective;
  /// The same in every forward pass over the micro-batch, so that a recomputation can repeat it.
  bool training;
  /// Activations have room for so many rows, which lets micro-batches of different sizes share
  /// them.
  Index most_tokens;
  /// How many logits may exist at a time.
  Index logit_elements;
  Recompute recompute = Recompute::nothing;
  /// Off in a forward pass that will be recomputed.
  bool saves_for_backward = training;
  /// If given, it sees the output of each layer of a Sequential.
  const std::function<void(TensorView)>* watch = nullptr;
  /// Of dropout.
  std::uint64_t seed = 0;
  KeyValueCache* cache = nullptr;

  /// Of the first token of each sequence.
  Index first_position() const { return cache != nullptr ? cache->length : 0; }
  /// For a matrix with so many rows to a token. It drops nothing outside training.
  DropoutMask mask_for(DropoutSite site, Index rows_per_token = 1) const;

  /// A row for each token.
  Activation activation(Index cols) const { return activation(cols, dtype); }
  Activation activation(Index cols, DType type) const {
    return pool.take(type, batch.size(), cols, most_tokens);
  }

  /// `value` if nobody else sees it, or else a copy, to be changed in place.
  Activation writable(Activation value) const;
  /// Keeps `value` for backward.
  void keep(Activation& kept, const Activation& value) const {
    if (saves_for_backward)
      kept = value.recompute ? Activation{value.view, {}, value.recompute} : value;
  }
  /// Whether a cheap layer that keeps `input` should set its output's `recompute`.
  bool may_recompute_from(const Activation& input) const {
    return recompute == Recompute::light && !input.recompute;
  }
  /// Hands over what keep() was given. Throws if no training pass went before.
  Activation restore(Activation& kept) const;

  bool requires_grad(std::optional<ParamId> id) const {
    return id && parameters.requires_grad(*id);
  }
  /// Empty for a parameter that is absent or frozen.
  GradientSlot gradient(std::optional<ParamId> id) const {
    return id && requires_grad(id) ? parameters.gradient(*id) : GradientSlot{};
  }
  void gradient_ready(std::optional<ParamId> id) const {
    if (id && requires_grad(id)) parameters.gradient_ready(*id);
  }
  void prefetch(std::optional<ParamId> id) const {
    if (id) parameters.prefetch(*id);
  }
};

/// A layer declares its parameters when it is built, and reaches them only through the context. Its
/// backward writes their gradients, says that they are ready, and lets go of what forward kept.
class Layer : public Interface {
 public:
  virtual Activation forward(const ForwardContext& context, Activation input) = 0;
  /// Takes the gradient of the output, and returns that of the input.
  virtual Activation backward(const ForwardContext& context, Activation output_grad) = 0;

  /// Says which parameters its next forward or backward will acquire.
  virtual void prefetch(const ForwardContext& /*context*/) const {}

  /// Forward and backward, plus `addend`. A layer whose last kernel can add it on the way overrides
  /// these.
  virtual Activation forward_plus(const ForwardContext& context, Activation input,
                                  const Activation& addend);
  virtual Activation backward_plus(const ForwardContext& context, Activation output_grad,
                                   const Activation& addend);
};

}  // namespace lockstep
