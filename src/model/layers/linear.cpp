#include "model/layers/linear.hpp"

#include <span>

namespace lockstep {
namespace {

bool has_outputs_first(const Projection& projection) {
  return projection.layout == Projection::Layout::outputs_first;
}

/// Neighbouring projections that one matmul takes together, and their columns of the output.
class PackedProjections {
 public:
  /// As many of the first of `rest` as lie one behind the other in memory.
  PackedProjections(const Pass& pass, std::span<const Projection> rest, Index first_column)
      : parameters_(pass.parameters) {
    std::size_t count = 1;
    while (count < rest.size() && continues(rest[count - 1], rest[count])) ++count;
    parts_ = rest.first(count);
    for (const Projection& part : parts_) {
      // Each is asked for, since that is what waits for its all-gather.
      weight_ = with_rows_of(weight_, parameters_.weight(part.weight));
      if (part.bias) bias_ = with_columns_of(bias_, parameters_.weight(*part.bias));
    }
    columns_ = {first_column, first_column + (has_outputs_first() ? weight_.rows : weight_.cols)};
  }

  std::size_t count() const { return parts_.size(); }
  Range columns() const { return columns_; }
  TensorView weight() const { return weight_; }
  TensorView bias() const { return bias_; }
  bool has_outputs_first() const { return lockstep::has_outputs_first(parts_.front()); }

  void write_gradients(const Pass& pass, TensorView input, TensorView output_grad) const {
    GradientSlot weight_grad;
    GradientSlot bias_grad;
    for (const Projection& part : parts_) {
      const GradientSlot weight = parameters_.gradient(part.weight);
      weight_grad = {with_rows_of(weight_grad.view, weight.view), weight.accumulate};
      if (!part.bias) continue;
      const GradientSlot bias = parameters_.gradient(*part.bias);
      bias_grad = {with_columns_of(bias_grad.view, bias.view), bias.accumulate};
    }
    using enum BiasGradient::Source;
    pass.ops.matmul({.a = has_outputs_first() ? output_grad : input,
                     .transpose_a = true,
                     .b = has_outputs_first() ? input : output_grad,
                     .c = weight_grad.view,
                     .accumulate = weight_grad.accumulate,
                     .bias_grad = {bias_grad, has_outputs_first() ? a : b}},
                    pass.stream);
    for (const Projection& part : parts_) {
      if (part.bias) parameters_.finish_gradient(*part.bias);
      parameters_.finish_gradient(part.weight);
    }
  }

 private:
  bool continues(const Projection& first, const Projection& second) const {
    const bool biases_fit = first.bias && second.bias
                                ? parameters_.are_adjacent(*first.bias, *second.bias)
                                : first.bias == second.bias;
    return lockstep::has_outputs_first(first) && lockstep::has_outputs_first(second) &&
           parameters_.are_adjacent(first.weight, second.weight) && biases_fit;
  }

  static TensorView with_rows_of(TensorView front, TensorView next) {
    return front.is_given() ? front.row_range({0, front.rows + next.rows}) : next;
  }
  static TensorView with_columns_of(TensorView front, TensorView next) {
    return front.is_given() ? front.elements({0, front.size() + next.size()}) : next;
  }

  Parameters& parameters_;
  std::span<const Projection> parts_;
  TensorView weight_;
  TensorView bias_;
  Range columns_;
};

template <class Body>
void for_each_matmul(const Pass& pass, std::span<const Projection> projections, const Body& body) {
  for (Index column = 0; !projections.empty();) {
    const PackedProjections packed(pass, projections, column);
    body(packed);
    column = packed.columns().end;
    projections = projections.subspan(packed.count());
  }
}

Activation gelu_of(const Pass& pass, TensorView input) {
  Activation output = pass.activation(input.cols);
  pass.ops.nonlinearity({Nonlinearity::gelu, input, output.view}, pass.stream);
  return output;
}

}  // namespace

Projection Projection::declare(ParamList& params, const std::string& name, const Spec& spec) {
  return declare_packed(params, {{name, spec}}).front();
}

std::vector<Projection> Projection::declare_packed(
    ParamList& params, const std::vector<std::pair<std::string, Spec>>& parts) {
  std::vector<Projection> projections;
  for (const auto& [name, spec] : parts) {
    Shape shape{spec.outputs, spec.inputs};
    if (spec.layout == Layout::inputs_first) std::swap(shape[0], shape[1]);
    projections.push_back(
        {.weight = params.declare(name + ".weight", shape, spec.init), .layout = spec.layout});
  }
  for (auto projection = projections.begin(); const auto& [name, spec] : parts) {
    if (spec.has_bias) projection->bias = params.declare(name + ".bias", {spec.outputs});
    ++projection;
  }
  return projections;
}

Index Linear::outputs(const Pass& pass) const {
  Index count = 0;
  for_each_matmul(pass, projections_,
                  [&](const PackedProjections& packed) { count = packed.columns().end; });
  return count;
}

Activation Linear::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  if (projections_.size() > 1) return Layer::forward_plus(pass, std::move(input), addend);
  return forward_with(pass, input, {.addend = addend});
}

Activation Linear::forward_with(const Pass& pass, const Activation& input,
                                const Epilogue& epilogue) {
  Activation output = pass.activation(outputs(pass));
  for_each_matmul(pass, projections_, [&](const PackedProjections& packed) {
    pass.ops.matmul({.a = input.view,
                     .b = packed.weight(),
                     .transpose_b = packed.has_outputs_first(),
                     .bias = packed.bias(),
                     .c = output.view.column_range(packed.columns()),
                     .epilogue = epilogue},
                    pass.stream);
  });
  pass.keep(input_, input);
  return output;
}

Activation Linear::backward_with(const Pass& pass, const Activation& output_grad,
                                 const Epilogue& epilogue) {
  const Activation input = pass.restore(input_);
  Activation input_grad = pass.activation(input.view.cols);
  for_each_matmul(pass, projections_, [&](const PackedProjections& packed) {
    const TensorView grad = output_grad.view.column_range(packed.columns());
    // The parameters' gradients come first, so that their reduction overlaps the input's.
    packed.write_gradients(pass, input.view, grad);
    pass.ops.matmul({.a = grad,
                     .b = packed.weight(),
                     .transpose_b = !packed.has_outputs_first(),
                     .c = input_grad.view,
                     .accumulate = packed.columns().begin > 0,
                     .epilogue = epilogue},
                    pass.stream);
  });
  return input_grad;
}

Activation GeluMlp::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  Activation gelu_input;
  Activation hidden;
  if (pass.recompute == Recompute::light) {
    // By the kernel that will repeat it, whose bits need not be those of a library's epilogue.
    gelu_input = expand_.forward(pass, std::move(input));
    hidden = gelu_of(pass, gelu_input.view);
    hidden.recompute = [this](const Pass& again) { return gelu_of(again, gelu_input_.view); };
  } else {
    hidden = pass.activation(expand_.outputs(pass));
    gelu_input = expand_.forward_with(pass, input, {.gelu_output = hidden.view});
  }
  pass.keep(gelu_input_, gelu_input);
  return contract_.forward_with(pass, hidden, {.addend = addend});
}

Activation GeluMlp::backward(const Pass& pass, Activation output_grad) {
  Activation hidden_grad =
      contract_.backward_with(pass, output_grad, {.gelu_input = gelu_input_.view});
  gelu_input_ = {};
  return expand_.backward(pass, std::move(hidden_grad));
}

}  // namespace lockstep
