#include <map>
#include <utility>

#include "api/nn/layer_core.hpp"

namespace lockstep::nn {
namespace {

/// A new tensor: either term may be one that a layer has kept.
Tensor sum_of(const Context& context, const Tensor& skipped, const Tensor& branch) {
  const TensorChecker checker(context);
  const TensorView addend = checker.check(skipped, "the input of a residual", Access::read);
  const TensorView result =
      checker.check(branch, "the output of a residual's layers", Access::read);
  if (branch.shape != skipped.shape || branch.dtype != skipped.dtype) {
    reject<MismatchError>("a residual cannot add {} {} to {} {}", name_of(skipped.dtype),
                          format_shape(skipped.shape), name_of(branch.dtype),
                          format_shape(branch.shape));
  }
  Tensor sum = context.empty(branch.shape, branch.dtype);
  const ContextState& state = internals_of(context);
  state.stream().copy(sum.data, result.data, result.bytes());
  state.model_ops().add(addend, matrix_view(sum), state.stream());
  return sum;
}

}  // namespace

void Layer::zero_gradients() const {
  const TensorChecker checker(context_);
  std::vector<TensorView> gradients;
  for (const Parameter& parameter : parameters()) {
    const Tensor* grad = std::get_if<Tensor>(&parameter.grad);
    if (parameter.frozen && (grad == nullptr || grad->data == nullptr)) continue;
    if (grad == nullptr)
      reject<TensorError>("the gradient of {} is Flat or Lent, and so not the layer's to zero",
                          parameter.name);
    gradients.push_back(checker.check(*grad, "the gradient of " + parameter.name, Access::write));
  }
  for (const TensorView& gradient : gradients)
    internals_of(context_).stream().zero(gradient.data, gradient.bytes());
}

Layer& Sequential::add(std::unique_ptr<Layer> layer) {
  require(layer != nullptr, "the layer to add is null");
  require<DeviceError>(layer->context() == context(),
                       "layer {} has another context, and so another device or stream",
                       layers_.size());
  awaits_backward_ = false;
  return *layers_.emplace_back(std::move(layer));
}

Tensor Sequential::forward(const Tensor& input, Mode mode) {
  // A pass that fails half-way leaves the layers with parts of two.
  if (mode == Mode::training) awaits_backward_ = false;
  Tensor value = input;
  for (const auto& layer : layers_) value = layer->forward(value, mode);
  if (mode == Mode::training) awaits_backward_ = true;
  return value;
}

Tensor Sequential::backward(const Tensor& output_grad) {
  if (!awaits_backward_) reject_early_backward();
  Tensor grad = output_grad;
  for (Index index = std::ssize(layers_) - 1; index >= 0; --index) {
    grad = layers_[index]->backward(grad);
    awaits_backward_ = false;  // Not before: the last layer may refuse its argument.
  }
  awaits_backward_ = false;
  return grad;
}

std::vector<Parameter> Sequential::parameters() const {
  std::vector<Parameter> all;
  std::map<std::pair<const void*, const void*>, std::size_t> seen;
  for (std::size_t index = 0; index < layers_.size(); ++index) {
    for (Parameter& parameter : layers_[index]->parameters()) {
      const Tensor* value = std::get_if<Tensor>(&parameter.value);
      const Tensor* grad = std::get_if<Tensor>(&parameter.grad);
      if (value != nullptr && grad != nullptr && value->data != nullptr) {
        // If only one of the two is shared, the optimizer must see that, and refuse it.
        const auto [first, is_new] = seen.emplace(std::pair(value->data, grad->data), all.size());
        if (!is_new) {
          all[first->second].uses += parameter.uses;
          continue;
        }
      }
      parameter.name = fmt::format("{}.{}", index, parameter.name);
      all.push_back(std::move(parameter));
    }
  }
  return all;
}

Tensor Residual::forward(const Tensor& input, Mode mode) {
  return sum_of(context(), input, Sequential::forward(input, mode));
}

Tensor Residual::backward(const Tensor& output_grad) {
  return sum_of(context(), output_grad, Sequential::backward(output_grad));
}

}  // namespace lockstep::nn
