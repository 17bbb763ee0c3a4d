#include "model/layers/layer.hpp"

#include <utility>

#include "core/error.hpp"

namespace lockstep {

Activation Pass::writable(Activation value) const {
  value.recompute = nullptr;
  if (!value.is_shared()) return value;
  Activation copy = activation(value.view.cols, value.view.dtype);
  stream.copy(copy.view.data, value.view.data, value.view.bytes());
  return copy;
}

Activation Pass::restore(Activation& kept) const {
  require<UsageError>(kept.view.is_given(), "backward needs a training forward pass before it");
  Activation value = std::exchange(kept, {});
  if (value.recompute) return value.recompute(*this);
  return value;
}

Activation Layer::forward_plus(const Pass& pass, Activation input, TensorView addend) {
  Activation output = pass.writable(forward(pass, std::move(input)));
  pass.ops.add(addend, output.view, pass.stream);
  return output;
}

Activation Layer::backward_plus(const Pass& pass, Activation output_grad, TensorView addend) {
  Activation input_grad = pass.writable(backward(pass, std::move(output_grad)));
  pass.ops.add(addend, input_grad.view, pass.stream);
  return input_grad;
}

}  // namespace lockstep
