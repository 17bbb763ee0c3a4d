#include "model/layers/layers.hpp"

#include <utility>

namespace lockstep {
namespace {

/// For a kernel that cannot leave a gradient out: that of a frozen parameter goes to `scratch`.
GradientSlot gradient_or_scratch(const ForwardContext& context, ParamId id, Activation& scratch) {
  if (context.requires_grad(id)) return context.gradient(id);
  const TensorView shape = matrix_view(nullptr, DType::fp32, context.parameters.shape(id));
  scratch = context.pool.take(shape.dtype, shape.rows, shape.cols, shape.rows);
  return {scratch.view};
}

Activation swiglu_of(const ForwardContext& context, TensorView input) {
  Activation output = context.activation(input.cols / 2);
  context.ops.swiglu({input, output.view}, context.stream);
  return output;
}

}  // namespace

Activation Embedding::forward(const ForwardContext& context, Activation /*input*/) {
  const WeightLease tokens = context.parameters.acquire(token_table_);
  const WeightLease positions = context.parameters.acquire(position_table_);
  TensorView position_rows = positions.view();
  if (position_table_)
    position_rows = position_rows.row_range({context.first_position(), position_rows.rows});
  Activation output = context.activation(tokens.view().cols);
  context.ops.embed({.tokens = context.batch.tokens,
                     .seq_len = context.batch.seq_len,
                     .token_table = tokens.view(),
                     .position_table = position_rows,
                     .output = output.view,
                     .documents = context.batch.documents},
                    context.stream);
  return output;
}

Activation Embedding::backward(const ForwardContext& context, Activation output_grad) {
  if (!context.requires_grad(token_table_) && !context.requires_grad(position_table_)) return {};
  Activation scratch;
  context.ops.embed_backward(
      {.tokens = context.batch.tokens,
       .seq_len = context.batch.seq_len,
       .output_grad = output_grad.view,
       .token_table_grad = gradient_or_scratch(context, token_table_, scratch),
       .position_table_grad = context.gradient(position_table_),
       .padding_token = padding_token_,
       .documents = context.batch.documents},
      context.stream);
  context.gradient_ready(position_table_);
  context.gradient_ready(token_table_);
  return {};
}

Activation Nonlinear::forward(const ForwardContext& context, Activation input) {
  Activation output = context.activation(input.view.cols);
  context.ops.nonlinearity({function_, input.view, output.view}, context.stream);
  context.keep(input_, input);
  return output;
}

Activation Nonlinear::backward(const ForwardContext& context, Activation output_grad) {
  const Activation input = context.restore(input_);
  Activation input_grad = context.activation(input.view.cols);
  context.ops.nonlinearity({function_, input.view, input_grad.view, output_grad.view},
                           context.stream);
  return input_grad;
}

Activation SwiGlu::forward(const ForwardContext& context, Activation input) {
  Activation output = swiglu_of(context, input.view);
  context.keep(input_, input);
  if (context.may_recompute_from(input))
    output.recompute = [this](const ForwardContext& again) {
      return swiglu_of(again, input_.view);
    };
  return output;
}

Activation SwiGlu::backward(const ForwardContext& context, Activation output_grad) {
  const Activation input = context.restore(input_);
  Activation input_grad = context.activation(input.view.cols);
  context.ops.swiglu({input.view, input_grad.view, output_grad.view}, context.stream);
  return input_grad;
}

LayerNorm::LayerNorm(ParamList& params, const std::string& name, Index width, float epsilon,
                     Norm kind)
    : kind_(kind),
      weight_(params.declare(name + ".weight", {width}, {.mean = 1})),
      epsilon_(epsilon) {
  if (kind == Norm::layer) bias_ = params.declare(name + ".bias", {width});
}

Activation LayerNorm::normalize(const ForwardContext& context, TensorView input,
                                TensorView moments) const {
  Activation output = context.activation(input.cols);
  const WeightLease weight = context.parameters.acquire(weight_);
  const WeightLease bias = context.parameters.acquire(bias_);
  context.ops.layer_norm({.kind = kind_,
                          .input = input,
                          .weight = weight.view(),
                          .bias = bias.view(),
                          .epsilon = epsilon_,
                          .output = output.view,
                          .moments = moments},
                         context.stream);
  return output;
}

Activation LayerNorm::forward(const ForwardContext& context, Activation input) {
  const Activation moments = context.activation(2, DType::fp32);
  Activation output = normalize(context, input.view, moments.view);
  context.keep(input_, input);
  context.keep(moments_, moments);
  if (context.may_recompute_from(input)) {
    output.recompute = [this](const ForwardContext& again) {
      return normalize(again, input_.view, moments_.view);
    };
  }
  return output;
}

Activation LayerNorm::backward_plus(const ForwardContext& context, Activation output_grad,
                                    const Activation& addend) {
  const Activation input = context.restore(input_);
  const Activation moments = context.restore(moments_);
  Activation input_grad = context.activation(input.view.cols);
  const WeightLease weight = context.parameters.acquire(weight_);
  context.ops.layer_norm_backward({.kind = kind_,
                                   .input = input.view,
                                   .weight = weight.view(),
                                   .moments = moments.view,
                                   .output_grad = output_grad.view,
                                   .input_grad = input_grad.view,
                                   .weight_grad = context.gradient(weight_),
                                   .bias_grad = context.gradient(bias_),
                                   .addend = addend.view},
                                  context.stream);
  context.gradient_ready(bias_);
  context.gradient_ready(weight_);
  return input_grad;
}

Activation Dropout::forward_plus(const ForwardContext& context, Activation input,
                                 const Activation& addend) {
  Activation output = context.activation(input.view.cols);
  context.ops.scale({input.view, output.view, 1, context.mask_for(site_), addend.view},
                    context.stream);
  return output;
}

}  // namespace lockstep
