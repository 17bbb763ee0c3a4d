#include "model/containers.hpp"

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

Activation Residual::forward(const Pass& pass, Activation input) {
  Activation output = pass.writable(branch_.forward(pass, input));
  pass.ops.add(input.view, output.view, pass.stream);
  return output;
}

Activation Residual::backward(const Pass& pass, Activation output_grad) {
  Activation input_grad = pass.writable(branch_.backward(pass, output_grad));
  pass.ops.add(output_grad.view, input_grad.view, pass.stream);
  return input_grad;
}

}  // namespace lockstep
