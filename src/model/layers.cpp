#include "model/layers.hpp"

#include <utility>

namespace lockstep {

Activation Embedding::forward(const Pass& pass, Activation /*input*/) {
  const TensorView token_table = pass.parameters.weight(token_table_);
  Activation output = pass.activation(token_table.cols);
  pass.ops.embed({.tokens = pass.batch.tokens,
                  .seq_len = pass.batch.seq_len,
                  .token_table = token_table,
                  .position_table = pass.parameters.weight(position_table_),
                  .output = output.view},
                 pass.stream);
  return output;
}

Activation Embedding::backward(const Pass& pass, Activation output_grad) {
  pass.ops.embed_backward({.tokens = pass.batch.tokens,
                           .seq_len = pass.batch.seq_len,
                           .output_grad = output_grad.view,
                           .token_table_grad = pass.parameters.gradient(token_table_),
                           .position_table_grad = pass.parameters.gradient(position_table_)},
                          pass.stream);
  pass.parameters.finish_gradient(position_table_);
  pass.parameters.finish_gradient(token_table_);
  return {};
}

Linear::Linear(ParamList& params, const std::string& name, Index inputs, Index outputs, Init init)
    : weight_(params.declare(name + ".weight", {inputs, outputs}, init)),
      bias_(params.declare(name + ".bias", {outputs})) {}

Activation Linear::forward_with(const Pass& pass, const Activation& input,
                                const Epilogue& epilogue) {
  const TensorView weight = pass.parameters.weight(weight_);
  Activation output = pass.activation(outputs_first_ ? weight.rows : weight.cols);
  pass.ops.matmul({.a = input.view,
                   .b = weight,
                   .transpose_b = outputs_first_,
                   .bias = bias_ ? pass.parameters.weight(*bias_) : TensorView{},
                   .c = output.view,
                   .epilogue = epilogue},
                  pass.stream);
  pass.keep(input_, input);
  return output;
}

Activation Linear::backward_with(const Pass& pass, const Activation& output_grad,
                                 const Epilogue& epilogue) {
  // The parameters' gradients come first, so that their reduction overlaps the input's.
  const Activation input = release(input_);
  const GradientSlot weight_grad = pass.parameters.gradient(weight_);
  if (bias_) pass.ops.sum_rows(output_grad.view, pass.parameters.gradient(*bias_), pass.stream);
  pass.ops.matmul({.a = outputs_first_ ? output_grad.view : input.view,
                   .transpose_a = true,
                   .b = outputs_first_ ? input.view : output_grad.view,
                   .c = weight_grad.view,
                   .accumulate = weight_grad.accumulate},
                  pass.stream);
  if (bias_) pass.parameters.finish_gradient(*bias_);
  pass.parameters.finish_gradient(weight_);

  Activation input_grad = pass.activation(input.view.cols);
  pass.ops.matmul({.a = output_grad.view,
                   .b = pass.parameters.weight(weight_),
                   .transpose_b = !outputs_first_,
                   .c = input_grad.view,
                   .epilogue = epilogue},
                  pass.stream);
  return input_grad;
}

Activation Nonlinear::forward(const Pass& pass, Activation input) {
  Activation output = pass.activation(input.view.cols);
  pass.ops.nonlinearity({function_, input.view, output.view}, pass.stream);
  pass.keep(input_, input);
  return output;
}

Activation Nonlinear::backward(const Pass& pass, Activation output_grad) {
  const Activation input = release(input_);
  Activation input_grad = pass.activation(input.view.cols);
  pass.ops.nonlinearity({function_, input.view, input_grad.view, output_grad.view}, pass.stream);
  return input_grad;
}

LayerNorm::LayerNorm(ParamList& params, const std::string& name, Index width, float epsilon)
    : weight_(params.declare(name + ".weight", {width}, {.mean = 1})),
      bias_(params.declare(name + ".bias", {width})),
      epsilon_(epsilon) {}

Activation LayerNorm::forward(const Pass& pass, Activation input) {
  Activation output = pass.activation(input.view.cols);
  const Activation moments = pass.activation(2, DType::fp32);
  pass.ops.layer_norm({.input = input.view,
                       .weight = pass.parameters.weight(weight_),
                       .bias = pass.parameters.weight(bias_),
                       .epsilon = epsilon_,
                       .output = output.view,
                       .moments = moments.view},
                      pass.stream);
  pass.keep(input_, input);
  pass.keep(moments_, moments);
  return output;
}

Activation LayerNorm::backward_plus(const Pass& pass, Activation output_grad, TensorView addend) {
  const Activation input = release(input_);
  const Activation moments = release(moments_);
  Activation input_grad = pass.activation(input.view.cols);
  pass.ops.layer_norm_backward({.input = input.view,
                                .weight = pass.parameters.weight(weight_),
                                .moments = moments.view,
                                .output_grad = output_grad.view,
                                .input_grad = input_grad.view,
                                .weight_grad = pass.parameters.gradient(weight_),
                                .bias_grad = pass.parameters.gradient(bias_),
                                .addend = addend},
                               pass.stream);
  pass.parameters.finish_gradient(bias_);
  pass.parameters.finish_gradient(weight_);
  return input_grad;
}

GeluMlp::GeluMlp(ParamList& params, const std::string& name, Index width, Index hidden_width,
                 Init first_init, Init second_init)
    : hidden_width_(hidden_width),
      expand_(params, name + ".c_fc", width, hidden_width, first_init),
      project_(params, name + ".c_proj", hidden_width, width, second_init) {}

Activation GeluMlp::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  const Activation hidden = pass.activation(hidden_width_);
  pass.keep(gelu_input_, expand_.forward_with(pass, input, {.gelu_output = hidden.view}));
  return project_.forward_with(pass, hidden, {.addend = addend});
}

Activation GeluMlp::backward(const Pass& pass, Activation output_grad) {
  const Activation gelu_input = release(gelu_input_);
  return expand_.backward(
      pass, project_.backward_with(pass, output_grad, {.gelu_input = gelu_input.view}));
}

Activation CausalAttention::forward(const Pass& pass, Activation input) {
  Activation output = pass.activation(input.view.cols / 3);
  const Activation log_sum_exp = pass.activation(heads_, DType::fp32);
  pass.ops.attention({pass.batch.seq_len, heads_, input.view, output.view, log_sum_exp.view},
                     pass.stream);
  pass.keep(qkv_, input);
  pass.keep(output_, output);
  pass.keep(log_sum_exp_, log_sum_exp);
  return output;
}

Activation CausalAttention::backward(const Pass& pass, Activation output_grad) {
  const Activation qkv = release(qkv_);
  const Activation output = release(output_);
  const Activation log_sum_exp = release(log_sum_exp_);
  Activation qkv_grad = pass.activation(qkv.view.cols);
  pass.ops.attention_backward(
      {.forward = {pass.batch.seq_len, heads_, qkv.view, output.view, log_sum_exp.view},
       .output_grad = output_grad.view,
       .qkv_grad = qkv_grad.view},
      pass.stream);
  return qkv_grad;
}

}  // namespace lockstep
