#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "model/layers/layer.hpp"

namespace lockstep {

class Sequential final : public Layer {
 public:
  /// Builds a layer at the end, and returns it.
  template <class L, class... Args>
  L& add(Args&&... args) {
    auto layer = std::make_unique<L>(std::forward<Args>(args)...);
    L& added = *layer;
    layers_.push_back(std::move(layer));
    return added;
  }

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  Activation forward_plus(const ForwardContext& context, Activation input,
                          const Activation& addend) override;
  Activation backward_plus(const ForwardContext& context, Activation output_grad,
                           const Activation& addend) override;
  void prefetch(const ForwardContext& context) const override {
    for (const auto& layer : layers_) layer->prefetch(context);
  }

 private:
  /// That layer, once it and the one that will run after it have been prefetched.
  Layer& next(const ForwardContext& context, Index index, Index following) const;
  Activation forward_of(const ForwardContext& context, Index index, Activation input) const;

  std::vector<std::unique_ptr<Layer>> layers_;
};

/// x + branch(x), for a branch of one layer or more.
class Residual final : public Layer {
 public:
  Sequential& branch() { return branch_; }

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  void prefetch(const ForwardContext& context) const override { branch_.prefetch(context); }

 private:
  Sequential branch_;
};

/// Layers whose activations backward may recompute, with the same bits, and so need not keep.
class Recomputable final : public Layer {
 public:
  Sequential& layers() { return layers_; }

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  void prefetch(const ForwardContext& context) const override { layers_.prefetch(context); }

 private:
  Sequential layers_;
  Activation input_;
};

}  // namespace lockstep
