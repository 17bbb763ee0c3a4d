#include "model/layers/containers.hpp"

namespace lockstep {

Activation Sequential::forward(const Pass& pass, Activation input) {
  for (const auto& layer : layers_) input = layer->forward(pass, std::move(input));
  return input;
}

Activation Sequential::backward(const Pass& pass, Activation output_grad) {
  for (Index i = std::ssize(layers_) - 1; i >= 0; --i) {
    output_grad = layers_[i]->backward(pass, std::move(output_grad));
  }
  return output_grad;
}

Activation Sequential::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  for (Index i = 0; i + 1 < std::ssize(layers_); ++i) {
    input = layers_[i]->forward(pass, std::move(input));
  }
  return layers_.back()->forward_plus(pass, std::move(input), addend);
}

Activation Sequential::backward_plus(const Pass& pass, Activation output_grad, TensorView addend) {
  for (Index i = std::ssize(layers_) - 1; i > 0; --i) {
    output_grad = layers_[i]->backward(pass, std::move(output_grad));
  }
  return layers_.front()->backward_plus(pass, std::move(output_grad), addend);
}

// The branch gets a copy of the loan, which keeps it from overwriting the addend.

Activation Residual::forward(const Pass& pass, Activation input) {
  return branch_.forward_plus(pass, input, input.view);
}

Activation Residual::backward(const Pass& pass, Activation output_grad) {
  return branch_.backward_plus(pass, output_grad, output_grad.view);
}

Activation Recomputable::forward(const Pass& pass, Activation input) {
  if (pass.recompute != Recompute::blocks) return layers_.forward(pass, std::move(input));
  pass.keep(input_, input);
  Pass forgetful = pass;
  forgetful.training = false;
  return layers_.forward(forgetful, std::move(input));
}

Activation Recomputable::backward(const Pass& pass, Activation output_grad) {
  if (pass.recompute == Recompute::blocks) layers_.forward(pass, pass.restore(input_));
  return layers_.backward(pass, std::move(output_grad));
}

}  // namespace lockstep
