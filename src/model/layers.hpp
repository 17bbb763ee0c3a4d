#pragma once

#include <optional>
#include <string>
#include <utility>

#include "model/layer.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// The sum of each token's row and its position's. It reads the batch, and has no input.
class Embedding final : public Layer {
 public:
  Embedding(ParamId token_table, ParamId position_table)
      : token_table_(token_table), position_table_(position_table) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  ParamId token_table_;
  ParamId position_table_;
};

class Linear final : public Layer {
 public:
  /// x W + b. The weight is [inputs, outputs], as GPT-2's files have it.
  Linear(ParamList& params, const std::string& name, Index inputs, Index outputs, Init init);
  /// x W' + b. The weight is [outputs, inputs], as PyTorch has it.
  Linear(ParamId weight, std::optional<ParamId> bias)
      : weight_(weight), bias_(bias), outputs_first_(true) {}

  Activation forward(const Pass& pass, Activation input) override {
    return forward_with(pass, input, {});
  }
  Activation backward(const Pass& pass, Activation output_grad) override {
    return backward_with(pass, output_grad, {});
  }
  Activation forward_plus(const Pass& pass, Activation input, TensorView addend) override {
    return forward_with(pass, input, {.addend = addend});
  }

  /// With an epilogue on the output, or on the input's gradient.
  Activation forward_with(const Pass& pass, const Activation& input, const Epilogue& epilogue);
  Activation backward_with(const Pass& pass, const Activation& output_grad,
                           const Epilogue& epilogue);

 private:
  ParamId weight_;
  std::optional<ParamId> bias_;
  bool outputs_first_ = false;
  Activation input_;
};

class Nonlinear final : public Layer {
 public:
  explicit Nonlinear(Nonlinearity function) : function_(function) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Nonlinearity function_;
  Activation input_;
};

class LayerNorm final : public Layer {
 public:
  LayerNorm(ParamList& params, const std::string& name, Index width, float epsilon);
  LayerNorm(ParamId weight, ParamId bias, float epsilon)
      : weight_(weight), bias_(bias), epsilon_(epsilon) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override {
    return backward_plus(pass, std::move(output_grad), {});
  }
  Activation backward_plus(const Pass& pass, Activation output_grad, TensorView addend) override;

 private:
  ParamId weight_;
  ParamId bias_;
  float epsilon_;
  Activation input_;
  Activation moments_;
};

/// Two linear layers with GELU between them, which rides on their products.
class GeluMlp final : public Layer {
 public:
  GeluMlp(ParamList& params, const std::string& name, Index width, Index hidden_width,
          Init first_init, Init second_init);

  Activation forward(const Pass& pass, Activation input) override {
    return forward_plus(pass, std::move(input), {});
  }
  Activation forward_plus(const Pass& pass, Activation input, TensorView addend) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Index hidden_width_;
  Linear expand_;
  Linear project_;
  Activation gelu_input_;
};

/// From queries, keys and values side by side, to the heads' outputs side by side.
class CausalAttention final : public Layer {
 public:
  explicit CausalAttention(Index heads) : heads_(heads) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Index heads_;
  Activation qkv_;
  Activation output_;
  Activation log_sum_exp_;
};

}  // namespace lockstep
