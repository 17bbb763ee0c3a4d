#include "model/layers/lora.hpp"

namespace lockstep {
namespace {

void write_gradient(const ForwardContext& context, ParamId id, TensorView output_grad,
                    TensorView input) {
  const GradientSlot slot = context.gradient(id);
  if (!slot.view.is_given()) return;
  context.ops.matmul({.a = output_grad,
                      .transpose_a = true,
                      .b = input,
                      .c = slot.view,
                      .accumulate = slot.accumulate},
                     context.stream);
  context.gradient_ready(id);
}

}  // namespace

Activation LoraBranch::after_dropout(const ForwardContext& context, const Activation& input) const {
  const DropoutMask mask = context.mask_for(matrices_.dropout);
  if (!mask.is_on()) return {input.view, {}};
  Activation dropped = context.activation(input.view.cols);
  context.ops.scale({input.view, dropped.view, 1, mask}, context.stream);
  return dropped;
}

Activation LoraBranch::narrowed(const ForwardContext& context, TensorView rows, TensorView matrix,
                                bool transposes) const {
  Activation result = context.activation(transposes ? matrix.rows : matrix.cols);
  context.ops.matmul({.a = rows, .b = matrix, .transpose_b = transposes, .c = result.view},
                     context.stream);
  if (matrices_.scale != 1)
    context.ops.scale({result.view, result.view, matrices_.scale}, context.stream);
  return result;
}

void LoraBranch::add_output(const ForwardContext& context, const Activation& input,
                            TensorView output) {
  const WeightLease a = context.parameters.acquire(matrices_.a);
  const WeightLease b = context.parameters.acquire(matrices_.b);
  const Activation hidden = narrowed(context, after_dropout(context, input).view, a.view(), true);
  context.ops.matmul(
      {.a = hidden.view, .b = b.view(), .transpose_b = true, .c = output, .accumulate = true},
      context.stream);
  context.keep(hidden_, hidden);
}

void LoraBranch::add_input_grad(const ForwardContext& context, const Activation& input,
                                TensorView output_grad, TensorView input_grad) {
  const WeightLease a = context.parameters.acquire(matrices_.a);
  const WeightLease b = context.parameters.acquire(matrices_.b);
  const Activation hidden_grad = narrowed(context, output_grad, b.view(), false);
  write_gradient(context, matrices_.b, output_grad, context.restore(hidden_).view);
  write_gradient(context, matrices_.a, hidden_grad.view, after_dropout(context, input).view);

  const DropoutMask mask = context.mask_for(matrices_.dropout);
  const Activation sums =
      mask.is_on() ? context.activation(input_grad.cols) : Activation{input_grad, {}};
  context.ops.matmul(
      {.a = hidden_grad.view, .b = a.view(), .c = sums.view, .accumulate = !mask.is_on()},
      context.stream);
  if (mask.is_on()) context.ops.scale({sums.view, input_grad, 1, mask, input_grad}, context.stream);
}

}  // namespace lockstep
