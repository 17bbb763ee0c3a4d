#include "model/layers/layers.hpp"

#include <utility>

namespace lockstep {
namespace {

TensorView weight_if_any(const Pass& pass, std::optional<ParamId> id) {
  return id ? pass.parameters.weight(*id) : TensorView{};
}

GradientSlot gradient_if_any(const Pass& pass, std::optional<ParamId> id) {
  return id ? pass.parameters.gradient(*id) : GradientSlot{};
}

Activation swiglu_of(const Pass& pass, TensorView input) {
  Activation output = pass.activation(input.cols / 2);
  pass.ops.swiglu({input, output.view}, pass.stream);
  return output;
}

}  // namespace

Activation Embedding::forward(const Pass& pass, Activation /*input*/) {
  const TensorView token_table = pass.parameters.weight(token_table_);
  Activation output = pass.activation(token_table.cols);
  pass.ops.embed({.tokens = pass.batch.tokens,
                  .seq_len = pass.batch.seq_len,
                  .token_table = token_table,
                  .position_table = weight_if_any(pass, position_table_),
                  .output = output.view},
                 pass.stream);
  return output;
}

Activation Embedding::backward(const Pass& pass, Activation output_grad) {
  pass.ops.embed_backward({.tokens = pass.batch.tokens,
                           .seq_len = pass.batch.seq_len,
                           .output_grad = output_grad.view,
                           .token_table_grad = pass.parameters.gradient(token_table_),
                           .position_table_grad = gradient_if_any(pass, position_table_),
                           .padding_token = padding_token_},
                          pass.stream);
  if (position_table_) pass.parameters.finish_gradient(*position_table_);
  pass.parameters.finish_gradient(token_table_);
  return {};
}

Activation Nonlinear::forward(const Pass& pass, Activation input) {
  Activation output = pass.activation(input.view.cols);
  pass.ops.nonlinearity({function_, input.view, output.view}, pass.stream);
  pass.keep(input_, input);
  return output;
}

Activation Nonlinear::backward(const Pass& pass, Activation output_grad) {
  const Activation input = pass.restore(input_);
  Activation input_grad = pass.activation(input.view.cols);
  pass.ops.nonlinearity({function_, input.view, input_grad.view, output_grad.view}, pass.stream);
  return input_grad;
}

Activation SwiGlu::forward(const Pass& pass, Activation input) {
  Activation output = swiglu_of(pass, input.view);
  pass.keep(input_, input);
  if (pass.may_recompute_from(input))
    output.recompute = [this](const Pass& again) { return swiglu_of(again, input_.view); };
  return output;
}

Activation SwiGlu::backward(const Pass& pass, Activation output_grad) {
  const Activation input = pass.restore(input_);
  Activation input_grad = pass.activation(input.view.cols);
  pass.ops.swiglu({input.view, input_grad.view, output_grad.view}, pass.stream);
  return input_grad;
}

LayerNorm::LayerNorm(ParamList& params, const std::string& name, Index width, float epsilon,
                     Norm kind)
    : weight_(params.declare(name + ".weight", {width}, {.mean = 1})), epsilon_(epsilon) {
  if (kind == Norm::layer) bias_ = params.declare(name + ".bias", {width});
}

Activation LayerNorm::normalize(const Pass& pass, TensorView input, TensorView moments) const {
  Activation output = pass.activation(input.cols);
  pass.ops.layer_norm({.input = input,
                       .weight = pass.parameters.weight(weight_),
                       .bias = weight_if_any(pass, bias_),
                       .epsilon = epsilon_,
                       .output = output.view,
                       .moments = moments},
                      pass.stream);
  return output;
}

Activation LayerNorm::forward(const Pass& pass, Activation input) {
  const Activation moments = pass.activation(2, DType::fp32);
  Activation output = normalize(pass, input.view, moments.view);
  pass.keep(input_, input);
  pass.keep(moments_, moments);
  if (pass.may_recompute_from(input)) {
    output.recompute = [this](const Pass& again) {
      return normalize(again, input_.view, moments_.view);
    };
  }
  return output;
}

Activation LayerNorm::backward_plus(const Pass& pass, Activation output_grad, TensorView addend) {
  const Activation input = pass.restore(input_);
  const Activation moments = pass.restore(moments_);
  Activation input_grad = pass.activation(input.view.cols);
  pass.ops.layer_norm_backward({.input = input.view,
                                .weight = pass.parameters.weight(weight_),
                                .moments = moments.view,
                                .output_grad = output_grad.view,
                                .input_grad = input_grad.view,
                                .weight_grad = pass.parameters.gradient(weight_),
                                .bias_grad = gradient_if_any(pass, bias_),
                                .addend = addend},
                               pass.stream);
  if (bias_) pass.parameters.finish_gradient(*bias_);
  pass.parameters.finish_gradient(weight_);
  return input_grad;
}

Activation CausalAttention::forward(const Pass& pass, Activation input) {
  Activation output = pass.activation(input.view.cols / (heads_ + 2 * kv_heads_) * heads_);
  const Activation log_sum_exp = pass.activation(heads_, DType::fp32);
  pass.ops.attention({pass.batch.seq_len, heads_, input.view, output.view, log_sum_exp.view},
                     pass.stream);
  pass.keep(qkv_, input);
  pass.keep(output_, output);
  pass.keep(log_sum_exp_, log_sum_exp);
  return output;
}

Activation CausalAttention::backward(const Pass& pass, Activation output_grad) {
  const Activation qkv = pass.restore(qkv_);
  const Activation output = pass.restore(output_);
  const Activation log_sum_exp = pass.restore(log_sum_exp_);
  Activation qkv_grad = pass.activation(qkv.view.cols);
  pass.ops.attention_backward(
      {.forward = {pass.batch.seq_len, heads_, qkv.view, output.view, log_sum_exp.view},
       .output_grad = output_grad.view,
       .qkv_grad = qkv_grad.view},
      pass.stream);
  return qkv_grad;
}

}  // namespace lockstep
