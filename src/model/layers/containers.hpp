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

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;
  Activation forward_plus(const Pass& pass, Activation input, TensorView addend) override;
  Activation backward_plus(const Pass& pass, Activation output_grad, TensorView addend) override;

 private:
  std::vector<std::unique_ptr<Layer>> layers_;
};

/// x + branch(x), for a branch of one layer or more.
class Residual final : public Layer {
 public:
  Sequential& branch() { return branch_; }

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Sequential branch_;
};

/// Layers whose activations a pass may recompute, with the same bits, and so need not keep.
class Recomputable final : public Layer {
 public:
  Sequential& layers() { return layers_; }

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Sequential layers_;
  Activation input_;
};

}  // namespace lockstep
