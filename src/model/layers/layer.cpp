#include "model/layers/layer.hpp"

#include <utility>

#include "core/error.hpp"

namespace lockstep {

DropoutMask ForwardContext::mask_for(DropoutSite site, Index rows_per_token) const {
  if (!training) return {};
  const std::uint64_t key =
      Random::scramble(Random::scramble(~seed) + static_cast<std::uint64_t>(site.number));
  // It may wrap, as the mask's own sums do.
  const auto first_row =
      static_cast<std::uint64_t>(batch.first_token) * static_cast<std::uint64_t>(rows_per_token);
  return {site.rate, key, static_cast<Index>(first_row)};
}

Activation ForwardContext::writable(Activation value) const {
  value.recompute = nullptr;
  if (!value.is_shared()) return value;
  Activation copy = activation(value.view.cols, value.view.dtype);
  stream.copy(copy.view.data, value.view.data, value.view.bytes());
  return copy;
}

Activation ForwardContext::restore(Activation& kept) const {
  require<UsageError>(kept.view.is_given(), "backward needs a training forward pass before it");
  Activation value = std::exchange(kept, {});
  if (value.recompute) return value.recompute(*this);
  return value;
}

Activation Layer::forward_plus(const ForwardContext& context, Activation input,
                               const Activation& addend) {
  Activation output = context.writable(forward(context, std::move(input)));
  context.ops.add(addend.view, output.view, context.stream);
  return output;
}

Activation Layer::backward_plus(const ForwardContext& context, Activation output_grad,
                                const Activation& addend) {
  Activation input_grad = context.writable(backward(context, std::move(output_grad)));
  context.ops.add(addend.view, input_grad.view, context.stream);
  return input_grad;
}

}  // namespace lockstep
