#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "core/param_access.hpp"
#include "core/tensor_view.hpp"
#include "kernels/dropout_mask.hpp"
#include "kernels/fast_paths.hpp"

namespace lockstep {

// Pointers and views are to device memory. Activations have one row per token, sequence after
// sequence, and share the weights' dtype. Gradient slots have a dtype of their own.

using Token = std::int32_t;

/// A target that adds nothing to the loss, the gradient or the token count. Any negative one is.
inline constexpr Token kIgnoredTarget = -100;

/// The documents that are packed into a batch's sequences. With none, each sequence is one.
struct Documents {
  /// Of each row, within its document.
  const std::int32_t* positions = nullptr;
  /// The first row of each, and then the number of rows.
  const std::int32_t* starts = nullptr;
  /// The same in host memory, which only the call that launches a kernel may read.
  const std::int32_t* host_starts = nullptr;
  Index count = 0;

  constexpr bool are_packed() const { return positions != nullptr; }
  constexpr Index position_of(Index row, Index seq_len) const {
    return are_packed() ? positions[row] : row % seq_len;
  }
};

/// What a matmul goes on to do with its sums. At most one of these is given, dense and like c.
struct Epilogue {
  /// Is added to c, which must not accumulate.
  TensorView addend{};
  /// Receives the GELU, in its tanh form, of c as it is stored.
  TensorView gelu_output{};
  /// GELU's slope at these values multiplies c, which turns an output's gradient into the input's.
  TensorView gelu_input{};
};

/// For a weight's gradient, c = a' b with no bias or epilogue. One operand is then the gradient of
/// the layer's output, and the sum of its rows is the bias's gradient.
struct BiasGradient {
  enum class Source : bool { a, b };

  GradientSlot slot{};
  Source source = Source::a;
};

/// c (+)= a b + bias, accumulated in fp32. a, b and c may have padding, where there is no epilogue.
struct MatmulArgs {
  TensorView a;
  bool transpose_a = false;
  TensorView b;
  bool transpose_b = false;
  /// One value per column of c, or empty.
  TensorView bias{};
  TensorView c;
  bool accumulate = false;
  Epilogue epilogue{};
  BiasGradient bias_grad{};
  /// What lies below the diagonal of c may be left undefined.
  bool upper_only = false;

  constexpr Index depth() const { return transpose_a ? a.rows : a.cols; }
  constexpr TensorView bias_grad_source() const {
    return bias_grad.source == BiasGradient::Source::a ? a : b;
  }
  /// What the sums start from, if anything.
  constexpr TensorView start() const { return accumulate ? c : epilogue.addend; }
};

struct EmbedArgs {
  const Token* tokens;
  Index seq_len;
  TensorView token_table;
  /// If given, each row gains that of its position.
  TensorView position_table;
  TensorView output;
  Documents documents{};
};

struct EmbedBackwardArgs {
  const Token* tokens;
  Index seq_len;
  TensorView output_grad;
  GradientSlot token_table_grad;
  /// If the model has such a table.
  GradientSlot position_table_grad;
  /// A token whose row gets no gradient, as with PyTorch's `padding_idx`.
  Token padding_token = -1;
  Documents documents{};
};

/// RMSNorm does not centre its rows.
enum class Norm : bool { layer, rms };

struct LayerNormArgs {
  Norm kind;
  TensorView input;
  TensorView weight;
  /// Or empty.
  TensorView bias;
  float epsilon;
  TensorView output;
  /// fp32, two per row: the mean and the reciprocal of the deviation.
  TensorView moments;
};

struct LayerNormBackwardArgs {
  Norm kind;
  TensorView input;
  TensorView weight;
  TensorView moments;
  TensorView output_grad;
  TensorView input_grad;
  /// Each is empty for a parameter that is frozen or absent.
  GradientSlot weight_grad;
  GradientSlot bias_grad;
  /// Is added to the input's gradient, if given.
  TensorView addend{};
};

/// Causal attention, with scores divided by the root of the head size.
struct AttentionArgs {
  Index seq_len;
  Index heads;
  /// Each row holds the queries of all heads, then the keys, then the values. Those two may have
  /// fewer heads, each of which then serves a group of neighbouring query heads.
  TensorView qkv;
  TensorView output;
  /// fp32, one per token and head, in the back end's own order.
  TensorView log_sum_exp;
  /// A token sees only its own.
  Documents documents{};
  /// If not 0, a token sees at most so many, itself included.
  Index window = 0;
  /// Of the probabilities. It has a row for each head of each token, and a column for each place in
  /// the sequence.
  DropoutMask dropout{};
  /// The outputs of earlier places in a sequence may be left undefined.
  Index first_query = 0;

  enum Part : std::uint8_t { query, key, value };

  constexpr bool has_window() const { return window > 0 && window < seq_len; }
  /// How many earlier tokens a row sees.
  constexpr Index reach_of(Index row) const {
    const Index position = documents.position_of(row, seq_len);
    return has_window() && position >= window ? window - 1 : position;
  }

  constexpr Index head_size() const { return output.cols / heads; }
  constexpr Index kv_width() const { return (qkv.cols - output.cols) / 2; }
  constexpr Index kv_heads() const { return kv_width() / head_size(); }
  constexpr Index group_size() const { return heads / kv_heads(); }
  /// Within `qkv`, or its gradient.
  constexpr Range columns_of(Part part) const {
    if (part == query) return {0, output.cols};
    return piece_of({output.cols, qkv.cols}, kv_width(), part == key ? 0 : 1);
  }
};

struct AttentionBackwardArgs {
  AttentionArgs forward;
  TensorView output_grad;
  TensorView qkv_grad;
};

/// Rotary position embedding, in place: element i of each head turns with element i + half.
struct RotateArgs {
  Index seq_len;
  /// Whole heads side by side. It may have padding.
  TensorView vectors;
  /// fp32, with a row as long as a head for each position: the cosines, and then the sines.
  TensorView angles;
  /// Turns the other way, which takes the output's gradient to the input's.
  bool backward = false;
  Documents documents{};
};

/// From gates and values side by side to silu(gate) * value; or, given the gradient of that, to
/// the gradients of the two.
struct SwiGluArgs {
  TensorView input;
  TensorView output;
  TensorView output_grad{};
};

/// output = factor * dropout(input) + addend. Each may have padding, and the output may be one of
/// the others.
struct ScaleArgs {
  TensorView input;
  TensorView output;
  float factor = 1;
  DropoutMask dropout{};
  TensorView addend{};
};

struct CrossEntropyArgs {
  /// May have padding.
  TensorView logits;
  const Token* targets;
  /// The rows' losses and their count are added to this.
  LossTally* tally;
  /// If given, the logits are replaced by their gradient times *loss_scale * token_weight.
  const float* loss_scale = nullptr;
  float token_weight = 1;
};

enum class Nonlinearity : std::uint8_t { relu, gelu };

/// output = f(input), or given the gradient of that, output = f'(input) * output_grad.
struct NonlinearityArgs {
  Nonlinearity function;
  TensorView input;
  TensorView output;
  TensorView output_grad{};
};

struct SquaredErrorArgs {
  TensorView prediction;
  /// Of any dtype.
  TensorView target;
  /// The squared differences and their number are added to this.
  LossTally* tally;
  /// If given, `grad` receives the gradient of their sum times this.
  const float* loss_scale = nullptr;
  TensorView grad{};
};

/// *result = *value, or the tally's loss if that is null, divided by the tally's count if `mean`.
struct TallyShareArgs {
  const LossTally* tally;
  const float* value;
  bool mean;
  float* result;

  LOCKSTEP_HOST_DEVICE void compute() const {
    const double whole = value != nullptr ? *value : tally->loss;
    *result = static_cast<float>(mean && tally->count > 0 ? whole / tally->count : whole);
  }
};

/// The kernels of the layers. Each gives the same bits however its work is split among threads.
class ModelOps : public Interface {
 public:
  /// Tries each fast path for `dtype` against its plain twin, and from then on takes those that
  /// agree. Returns a sentence on each of the others. It waits for the stream.
  virtual std::vector<std::string> enable_fast_paths(DType dtype, Stream& stream) = 0;
  /// After that, what has become of each.
  virtual std::vector<FastPathStatus> fast_paths(DType dtype) const = 0;

  virtual void matmul(const MatmulArgs& args, Stream& stream) = 0;
  /// `input` may have padding.
  virtual void sum_rows(TensorView input, GradientSlot sum, Stream& stream) = 0;
  /// to += from
  virtual void add(TensorView from, TensorView to, Stream& stream) = 0;
  virtual void scale(const ScaleArgs& args, Stream& stream) = 0;

  virtual void embed(const EmbedArgs& args, Stream& stream) = 0;
  virtual void embed_backward(const EmbedBackwardArgs& args, Stream& stream) = 0;

  virtual void layer_norm(const LayerNormArgs& args, Stream& stream) = 0;
  virtual void layer_norm_backward(const LayerNormBackwardArgs& args, Stream& stream) = 0;

  virtual void attention(const AttentionArgs& args, Stream& stream) = 0;
  virtual void attention_backward(const AttentionBackwardArgs& args, Stream& stream) = 0;

  /// Keeps NaN.
  virtual void nonlinearity(const NonlinearityArgs& args, Stream& stream) = 0;

  virtual void swiglu(const SwiGluArgs& args, Stream& stream) = 0;
  virtual void rotate(const RotateArgs& args, Stream& stream) = 0;
  virtual void cross_entropy(const CrossEntropyArgs& args, Stream& stream) = 0;
  virtual void squared_error(const SquaredErrorArgs& args, Stream& stream) = 0;
  virtual void tally_share(const TallyShareArgs& args, Stream& stream) = 0;
};

}  // namespace lockstep
