#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/param_access.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "runtime/optimizer_internals.hpp"

namespace lockstep::nn {

/// Gives a parameter's first values, from element `first` on.
using Initializer = std::function<void(Index first, std::span<float> values)>;

/// A built-in layer's parameters, in memory of its own. That is taken only when it is first needed,
/// which for a layer that is attached to an optimizer is never.
class OwnParameters final : public ParamAccess {
 public:
  explicit OwnParameters(Context context) : context_(std::move(context)) {}
  ~OwnParameters() override { clear(); }

  /// With a gradient of zeros. Those of two or more dimensions decay.
  ParamId add(std::string name, const Shape& shape, DType dtype, Initializer initializer);
  /// One that has its Tensors.
  ParamId add(Parameter parameter);

  /// Flat, where they have no memory yet.
  const std::vector<Parameter>& declared() const { return parameters_; }
  const Initializer& initializer(ParamId id) const { return initializers_[id]; }
  const std::vector<Parameter>& allocated();
  void clear();

  const Shape& shape(ParamId id) const override;
  /// The caller freezes a parameter in a list of its own, which the layer never sees.
  bool requires_grad(ParamId /*id*/) const override { return true; }
  GradientSlot gradient(ParamId id) override {
    return {matrix_view(std::get<Tensor>(allocated()[id].grad)), true};
  }
  /// Layer::backward_and_reduce() tells the optimizer, once the whole layer is done.
  void gradient_ready(ParamId /*id*/) override {}

 private:
  TensorView lend_weight(ParamId id) override {
    return matrix_view(std::get<Tensor>(allocated()[id].value));
  }

  Context context_;
  std::vector<Parameter> parameters_;
  std::vector<Initializer> initializers_;
};

/// The same parameters in an optimizer's pools.
class AttachedParameters final : public ParamAccess {
 public:
  struct Entry {
    ParamId id;
    Shape shape;
  };

  AttachedParameters(ShardedAdamW& optimizer, std::vector<Entry> entries)
      : optimizer_(optimizer), entries_(std::move(entries)) {}

  const Shape& shape(ParamId id) const override { return entries_[id].shape; }
  bool requires_grad(ParamId id) const override {
    return !detail::OptimizerInternals{optimizer_}.is_frozen(entries_[id].id);
  }
  GradientSlot gradient(ParamId id) override {
    const bool accumulate =
        detail::OptimizerInternals{optimizer_}.has_claimed_gradient(entries_[id].id);
    return {matrix_view(optimizer_.gradient(entries_[id].id)), accumulate};
  }
  void gradient_ready(ParamId id) override { optimizer_.finish_gradient(entries_[id].id); }

 private:
  TensorView lend_weight(ParamId id) override {
    return matrix_view(optimizer_.acquire_weight(entries_[id].id));
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): only a weight that was acquired is released.
  void release_weight(ParamId id) noexcept override { optimizer_.release_weight(entries_[id].id); }

  ShardedAdamW& optimizer_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep::nn
