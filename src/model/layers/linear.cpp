#include "model/layers/linear.hpp"

#include <algorithm>
#include <span>

namespace lockstep {
namespace {

bool has_outputs_first(const Projection& projection) {
  return projection.layout == Projection::Layout::outputs_first;
}

Index outputs_of(const ForwardContext& context, const Projection& projection) {
  return context.parameters.shape(projection.weight)[has_outputs_first(projection) ? 0 : 1];
}

/// Neighbouring projections that one matmul takes together, and their columns of the output.
class PackedProjections {
 public:
  /// As many of the first of `rest` as lie one behind the other in memory.
  PackedProjections(const ForwardContext& context, std::span<const Projection> rest,
                    Index first_column)
      : context_(context),
        first_(rest.front()),
        columns_{first_column, first_column + outputs_of(context, first_)} {
    for (; count_ < std::ssize(rest) && continues(rest[count_ - 1], rest[count_]); ++count_)
      columns_.end += outputs_of(context, rest[count_]);
  }

  int count() const { return count_; }
  Range columns() const { return columns_; }
  bool has_outputs_first() const { return lockstep::has_outputs_first(first_); }
  WeightLease acquire_weight() const { return context_.parameters.acquire(first_.weight, count_); }
  WeightLease acquire_bias() const {
    return context_.parameters.acquire(first_.bias.value_or(0), first_.bias ? count_ : 0);
  }

  void write_gradients(TensorView input, TensorView output_grad) const {
    const GradientSlot weight_grad = gradients(first_.weight);
    const GradientSlot bias_grad = gradients(first_.bias);
    using enum BiasGradient::Source;
    if (weight_grad.view.is_given()) {
      context_.ops.matmul({.a = has_outputs_first() ? output_grad : input,
                           .transpose_a = true,
                           .b = has_outputs_first() ? input : output_grad,
                           .c = weight_grad.view,
                           .accumulate = weight_grad.accumulate,
                           .bias_grad = {bias_grad, has_outputs_first() ? a : b}},
                          context_.stream);
    } else if (bias_grad.view.is_given()) {
      context_.ops.sum_rows(output_grad, bias_grad, context_.stream);
    }
    for (int part = 0; part < count_; ++part) {
      if (first_.bias) context_.gradient_ready(*first_.bias + part);
      context_.gradient_ready(first_.weight + part);
    }
  }

 private:
  GradientSlot gradients(std::optional<ParamId> first) const {
    return context_.parameters.gradients(first.value_or(0),
                                         context_.requires_grad(first) ? count_ : 0);
  }

  bool can_join(std::optional<ParamId> first, std::optional<ParamId> second) const {
    if (!first || !second) return first == second;
    return *second == *first + 1 && context_.parameters.is_followed_by_next(*first) &&
           context_.requires_grad(first) == context_.requires_grad(second);
  }

  bool continues(const Projection& first, const Projection& second) const {
    return lockstep::has_outputs_first(first) && lockstep::has_outputs_first(second) &&
           can_join(first.weight, second.weight) && can_join(first.bias, second.bias);
  }

  const ForwardContext& context_;
  const Projection& first_;
  int count_ = 1;
  Range columns_;
};

template <class Body>
void for_each_matmul(const ForwardContext& context, std::span<const Projection> projections,
                     const Body& body) {
  for (Index column = 0; !projections.empty();) {
    const PackedProjections packed(context, projections, column);
    body(packed);
    column = packed.columns().end;
    projections = projections.subspan(packed.count());
  }
}

Activation gelu_of(const ForwardContext& context, TensorView input) {
  Activation output = context.activation(input.cols);
  context.ops.nonlinearity({Nonlinearity::gelu, input, output.view}, context.stream);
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
        {.weight = params.declare_hidden_matrix(name + ".weight", shape, spec.init),
         .layout = spec.layout});
  }
  for (auto projection = projections.begin(); const auto& [name, spec] : parts) {
    if (spec.has_bias) projection->bias = params.declare(name + ".bias", {spec.outputs});
    ++projection;
  }
  for (auto projection = projections.begin(); const auto& [name, spec] : parts) {
    projection->lora =
        params.add_linear({name, projection->weight, spec.layout == Layout::inputs_first});
    ++projection;
  }
  return projections;
}

Linear::Linear(std::vector<Projection> projections) : projections_(std::move(projections)) {
  for (Index number = 0; const Projection& projection : projections_) {
    if (projection.lora) adapters_.emplace_back(*projection.lora, number);
    ++number;
  }
}

void Linear::prefetch(const ForwardContext& context) const {
  for (const Projection& projection : projections_) {
    context.prefetch(projection.weight);
    context.prefetch(projection.bias);
  }
  for (const LoraBranch& adapter : adapters_) adapter.prefetch(context);
}

Range Linear::columns_of(const ForwardContext& context, Index projection) const {
  Range columns;
  for (Index i = 0; i <= projection; ++i)
    columns = {columns.end, columns.end + outputs_of(context, projections_[i])};
  return columns;
}

Index Linear::outputs(const ForwardContext& context) const {
  return columns_of(context, std::ssize(projections_) - 1).end;
}

bool Linear::needs_input(const ForwardContext& context) const {
  return !adapters_.empty() || std::ranges::any_of(projections_, [&](const Projection& projection) {
    return context.requires_grad(projection.weight);
  });
}

Activation Linear::forward_plus(const ForwardContext& context, Activation input,
                                const Activation& addend) {
  if (projections_.size() > 1) return Layer::forward_plus(context, std::move(input), addend);
  return forward_with(context, input, {.addend = addend.view});
}

Activation Linear::forward_with(const ForwardContext& context, const Activation& input,
                                const Epilogue& epilogue) {
  Activation output = context.activation(outputs(context));
  // GELU must wait for an adapter's part of the sum.
  const Epilogue fused = adapters_.empty() ? epilogue : Epilogue{.addend = epilogue.addend};
  for_each_matmul(context, projections_, [&](const PackedProjections& packed) {
    const WeightLease weight = packed.acquire_weight();
    const WeightLease bias = packed.acquire_bias();
    context.ops.matmul({.a = input.view,
                        .b = weight.view(),
                        .transpose_b = packed.has_outputs_first(),
                        .bias = bias.view(),
                        .c = output.view.column_range(packed.columns()),
                        .epilogue = fused},
                       context.stream);
  });
  for (LoraBranch& adapter : adapters_)
    adapter.add_output(context, input,
                       output.view.column_range(columns_of(context, adapter.projection())));
  if (!adapters_.empty() && epilogue.gelu_output.is_given())
    context.ops.nonlinearity({Nonlinearity::gelu, output.view, epilogue.gelu_output},
                             context.stream);
  // Behind frozen weights, only its shape is of use.
  context.keep(input_, needs_input(context) ? input : Activation{input.view, {}});
  return output;
}

Activation Linear::backward_with(const ForwardContext& context, const Activation& output_grad,
                                 const Epilogue& epilogue) {
  const Activation input = context.restore(input_);
  Activation input_grad = context.activation(input.view.cols);
  for_each_matmul(context, projections_, [&](const PackedProjections& packed) {
    const TensorView grad = output_grad.view.column_range(packed.columns());
    // The parameters' gradients come first, so that their reduction overlaps the input's.
    packed.write_gradients(input.view, grad);
    const WeightLease weight = packed.acquire_weight();
    context.ops.matmul({.a = grad,
                        .b = weight.view(),
                        .transpose_b = !packed.has_outputs_first(),
                        .c = input_grad.view,
                        .accumulate = packed.columns().begin > 0,
                        .epilogue = adapters_.empty() ? epilogue : Epilogue{}},
                       context.stream);
  });
  for (LoraBranch& adapter : adapters_)
    adapter.add_input_grad(context, input,
                           output_grad.view.column_range(columns_of(context, adapter.projection())),
                           input_grad.view);
  if (adapters_.empty() || !epilogue.gelu_input.is_given()) return input_grad;
  Activation through_gelu = context.activation(input.view.cols);
  context.ops.nonlinearity(
      {Nonlinearity::gelu, epilogue.gelu_input, through_gelu.view, input_grad.view},
      context.stream);
  return through_gelu;
}

Activation GeluMlp::forward_plus(const ForwardContext& context, Activation input,
                                 const Activation& addend) {
  Activation gelu_input;
  Activation hidden;
  if (context.recompute == Recompute::light) {
    // By the kernel that will repeat it, whose bits need not be those of a library's epilogue.
    gelu_input = expand_.forward(context, std::move(input));
    hidden = gelu_of(context, gelu_input.view);
    hidden.recompute = [this](const ForwardContext& again) {
      return gelu_of(again, gelu_input_.view);
    };
  } else {
    hidden = context.activation(expand_.outputs(context));
    gelu_input = expand_.forward_with(context, input, {.gelu_output = hidden.view});
  }
  context.keep(gelu_input_, gelu_input);
  return contract_.forward_with(context, hidden, {.addend = addend.view});
}

Activation GeluMlp::backward(const ForwardContext& context, Activation output_grad) {
  Activation hidden_grad =
      contract_.backward_with(context, output_grad, {.gelu_input = gelu_input_.view});
  gelu_input_ = {};
  return expand_.backward(context, std::move(hidden_grad));
}

}  // namespace lockstep
