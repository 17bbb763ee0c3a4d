#include "model/layers/containers.hpp"

namespace lockstep {

Layer& Sequential::next(const ForwardContext& context, Index index, Index following) const {
  if (index == 0 || index + 1 == std::ssize(layers_)) layers_[index]->prefetch(context);
  if (following >= 0 && following < std::ssize(layers_)) layers_[following]->prefetch(context);
  return *layers_[index];
}

Activation Sequential::forward_of(const ForwardContext& context, Index index,
                                  Activation input) const {
  Activation output = next(context, index, index + 1).forward(context, std::move(input));
  if (context.watch != nullptr) (*context.watch)(output.view);
  return output;
}

Activation Sequential::forward(const ForwardContext& context, Activation input) {
  for (Index i = 0; i < std::ssize(layers_); ++i) input = forward_of(context, i, std::move(input));
  return input;
}

Activation Sequential::backward(const ForwardContext& context, Activation output_grad) {
  for (Index i = std::ssize(layers_) - 1; i >= 0; --i)
    output_grad = next(context, i, i - 1).backward(context, std::move(output_grad));
  return output_grad;
}

Activation Sequential::forward_plus(const ForwardContext& context, Activation input,
                                    const Activation& addend) {
  for (Index i = 0; i + 1 < std::ssize(layers_); ++i)
    input = forward_of(context, i, std::move(input));
  return layers_.back()->forward_plus(context, std::move(input), addend);
}

Activation Sequential::backward_plus(const ForwardContext& context, Activation output_grad,
                                     const Activation& addend) {
  for (Index i = std::ssize(layers_) - 1; i > 0; --i)
    output_grad = next(context, i, i - 1).backward(context, std::move(output_grad));
  return layers_.front()->backward_plus(context, std::move(output_grad), addend);
}

// The branch gets a copy of the loan, which keeps it from overwriting the addend.

Activation Residual::forward(const ForwardContext& context, Activation input) {
  return branch_.forward_plus(context, input, input);
}

Activation Residual::backward(const ForwardContext& context, Activation output_grad) {
  return branch_.backward_plus(context, output_grad, output_grad);
}

Activation Recomputable::forward(const ForwardContext& context, Activation input) {
  if (context.recompute != Recompute::blocks) return layers_.forward(context, std::move(input));
  context.keep(input_, input);
  ForwardContext forgetful = context;
  forgetful.saves_for_backward = false;
  return layers_.forward(forgetful, std::move(input));
}

Activation Recomputable::backward(const ForwardContext& context, Activation output_grad) {
  if (context.recompute == Recompute::blocks) layers_.forward(context, context.restore(input_));
  return layers_.backward(context, std::move(output_grad));
}

}  // namespace lockstep
