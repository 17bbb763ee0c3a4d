#include "model/linear.hpp"

namespace lockstep {
namespace {

bool has_outputs_first(const Projection& projection) {
  return projection.layout == Projection::Layout::outputs_first;
}

/// Its columns of the output, which follow those `before`.
Range columns_after(Range before, const Projection& projection, const Pass& pass) {
  const TensorView weight = pass.parameters.weight(projection.weight);
  return {before.end, before.end + (has_outputs_first(projection) ? weight.rows : weight.cols)};
}

void finish_gradients(const Projection& projection, const Pass& pass, TensorView input,
                      TensorView output_grad) {
  const std::optional<ParamId> bias = projection.bias;
  const GradientSlot weight_grad = pass.parameters.gradient(projection.weight);
  if (bias) pass.ops.sum_rows(output_grad, pass.parameters.gradient(*bias), pass.stream);
  pass.ops.matmul({.a = has_outputs_first(projection) ? output_grad : input,
                   .transpose_a = true,
                   .b = has_outputs_first(projection) ? input : output_grad,
                   .c = weight_grad.view,
                   .accumulate = weight_grad.accumulate},
                  pass.stream);
  if (bias) pass.parameters.finish_gradient(*bias);
  pass.parameters.finish_gradient(projection.weight);
}

}  // namespace

Projection Projection::declare(ParamList& params, const std::string& name, const Spec& spec) {
  Shape shape{spec.outputs, spec.inputs};
  if (spec.layout == Layout::inputs_first) std::swap(shape[0], shape[1]);
  Projection projection{.weight = params.declare(name + ".weight", shape, spec.init),
                        .layout = spec.layout};
  if (spec.has_bias) projection.bias = params.declare(name + ".bias", {spec.outputs});
  return projection;
}

Index Linear::outputs(const Pass& pass) const {
  Range columns;
  for (const Projection& part : projections_) columns = columns_after(columns, part, pass);
  return columns.end;
}

Activation Linear::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  if (projections_.size() > 1) return Layer::forward_plus(pass, std::move(input), addend);
  return forward_with(pass, input, {.addend = addend});
}

Activation Linear::forward_with(const Pass& pass, const Activation& input,
                                const Epilogue& epilogue) {
  Activation output = pass.activation(outputs(pass));
  for (Range columns; const Projection& part : projections_) {
    columns = columns_after(columns, part, pass);
    pass.ops.matmul({.a = input.view,
                     .b = pass.parameters.weight(part.weight),
                     .transpose_b = has_outputs_first(part),
                     .bias = part.bias ? pass.parameters.weight(*part.bias) : TensorView{},
                     .c = output.view.column_range(columns),
                     .epilogue = epilogue},
                    pass.stream);
  }
  pass.keep(input_, input);
  return output;
}

Activation Linear::backward_with(const Pass& pass, const Activation& output_grad,
                                 const Epilogue& epilogue) {
  const Activation input = release(input_);
  Activation input_grad = pass.activation(input.view.cols);
  for (Range columns; const Projection& part : projections_) {
    columns = columns_after(columns, part, pass);
    const TensorView grad = output_grad.view.column_range(columns);
    // The parameters' gradients come first, so that their reduction overlaps the input's.
    finish_gradients(part, pass, input.view, grad);
    pass.ops.matmul({.a = grad,
                     .b = pass.parameters.weight(part.weight),
                     .transpose_b = !has_outputs_first(part),
                     .c = input_grad.view,
                     .accumulate = columns.begin > 0,
                     .epilogue = epilogue},
                    pass.stream);
  }
  return input_grad;
}

Activation GeluMlp::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  const Activation hidden = pass.activation(expand_.outputs(pass));
  pass.keep(gelu_input_, expand_.forward_with(pass, input, {.gelu_output = hidden.view}));
  return contract_.forward_with(pass, hidden, {.addend = addend});
}

Activation GeluMlp::backward(const Pass& pass, Activation output_grad) {
  const Activation gelu_input = release(gelu_input_);
  return expand_.backward(
      pass, contract_.backward_with(pass, output_grad, {.gelu_input = gelu_input.view}));
}

}  // namespace lockstep
