#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/parameters.hpp"
#include "core/tensor_view.hpp"

namespace lockstep {

// Pointers and views are to device memory. Activations have one row per token, sequence after
// sequence, and share the weights' dtype. Gradient slots have a dtype of their own.

using Token = std::int32_t;

/// A target that adds nothing to the loss, the gradient or the token count. Any negative one is.
inline constexpr Token kIgnoredTarget = -100;

/// c (+)= a b + bias, accumulated in fp32.
struct MatmulArgs {
  TensorView a;
  bool transpose_a = false;
  TensorView b;
  bool transpose_b = false;
  /// One value per column of c, or empty.
  TensorView bias{};
  TensorView c;
  bool accumulate = false;
};

struct EmbedArgs {
  const Token* tokens;
  Index seq_len;
  TensorView token_table;
  TensorView position_table;
  TensorView output;
};

struct EmbedBackwardArgs {
  const Token* tokens;
  Index seq_len;
  TensorView output_grad;
  GradientSlot token_table_grad;
  GradientSlot position_table_grad;
};

struct LayerNormArgs {
  TensorView input;
  TensorView weight;
  TensorView bias;
  float epsilon;
  TensorView output;
  /// fp32, two per row: the mean and the reciprocal of the deviation.
  TensorView moments;
};

struct LayerNormBackwardArgs {
  TensorView input;
  TensorView weight;
  TensorView moments;
  TensorView output_grad;
  TensorView input_grad;
  GradientSlot weight_grad;
  GradientSlot bias_grad;
};

/// Causal attention, with scores divided by the root of the head size.
struct AttentionArgs {
  Index seq_len;
  Index heads;
  /// Each row holds the queries of all heads, then their keys, then their values.
  TensorView qkv;
  TensorView output;
  /// fp32, one per token and head, in the back end's own order.
  TensorView log_sum_exp;
};

struct AttentionBackwardArgs {
  AttentionArgs forward;
  TensorView output_grad;
  TensorView qkv_grad;
};

struct CrossEntropyArgs {
  TensorView logits;
  const Token* targets;
  /// The rows' losses and their count are added to this.
  LossTally* tally;
  /// If given, the logits are replaced by their gradient times *loss_scale * token_weight.
  const float* loss_scale = nullptr;
  float token_weight = 1;
};

/// The kernels of the layers. Each gives the same bits however its work is split among threads.
class ModelOps : public Interface {
 public:
  virtual void matmul(const MatmulArgs& args, Stream& stream) = 0;
  virtual void sum_rows(TensorView input, GradientSlot sum, Stream& stream) = 0;
  /// to += from
  virtual void add(TensorView from, TensorView to, Stream& stream) = 0;

  virtual void embed(const EmbedArgs& args, Stream& stream) = 0;
  virtual void embed_backward(const EmbedBackwardArgs& args, Stream& stream) = 0;

  virtual void layer_norm(const LayerNormArgs& args, Stream& stream) = 0;
  virtual void layer_norm_backward(const LayerNormBackwardArgs& args, Stream& stream) = 0;

  /// The tanh form.
  virtual void gelu(TensorView input, TensorView output, Stream& stream) = 0;
  /// Turns the output's gradient into the input's, in place.
  virtual void gelu_backward(TensorView input, TensorView grad, Stream& stream) = 0;

  virtual void attention(const AttentionArgs& args, Stream& stream) = 0;
  virtual void attention_backward(const AttentionBackwardArgs& args, Stream& stream) = 0;

  virtual void cross_entropy(const CrossEntropyArgs& args, Stream& stream) = 0;
};

}  // namespace lockstep
