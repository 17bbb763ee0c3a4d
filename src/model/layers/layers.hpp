#pragma once

#include <optional>
#include <string>
#include <utility>

#include "model/layers/layer.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// Each token's row, plus its position's if there is such a table. It reads the batch, and has no
/// input.
class Embedding final : public Layer {
 public:
  Embedding(ParamId token_table, std::optional<ParamId> position_table, Token padding_token = -1)
      : token_table_(token_table), position_table_(position_table), padding_token_(padding_token) {}

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  void prefetch(const ForwardContext& context) const override {
    context.prefetch(token_table_);
    context.prefetch(position_table_);
  }

 private:
  ParamId token_table_;
  std::optional<ParamId> position_table_;
  Token padding_token_;
};

class Nonlinear final : public Layer {
 public:
  explicit Nonlinear(Nonlinearity function) : function_(function) {}

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;

 private:
  Nonlinearity function_;
  Activation input_;
};

/// From gates and values side by side, to silu(gate) * value.
class SwiGlu final : public Layer {
 public:
  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;

 private:
  Activation input_;
};

class LayerNorm final : public Layer {
 public:
  /// Declares a weight, and for Norm::layer a bias.
  LayerNorm(ParamList& params, const std::string& name, Index width, float epsilon,
            Norm kind = Norm::layer);
  LayerNorm(Norm kind, ParamId weight, std::optional<ParamId> bias, float epsilon)
      : kind_(kind), weight_(weight), bias_(bias), epsilon_(epsilon) {}

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override {
    return backward_plus(context, std::move(output_grad), {});
  }
  Activation backward_plus(const ForwardContext& context, Activation output_grad,
                           const Activation& addend) override;
  void prefetch(const ForwardContext& context) const override {
    context.prefetch(weight_);
    context.prefetch(bias_);
  }

 private:
  Activation normalize(const ForwardContext& context, TensorView input, TensorView moments) const;

  Norm kind_;
  ParamId weight_;
  std::optional<ParamId> bias_;
  float epsilon_;
  Activation input_;
  Activation moments_;
};

/// It keeps nothing: backward works the mask out again.
class Dropout final : public Layer {
 public:
  explicit Dropout(DropoutSite site) : site_(site) {}

  Activation forward(const ForwardContext& context, Activation input) override {
    return forward_plus(context, std::move(input), {});
  }
  Activation forward_plus(const ForwardContext& context, Activation input,
                          const Activation& addend) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override {
    return forward(context, std::move(output_grad));
  }

 private:
  DropoutSite site_;
};

}  // namespace lockstep
