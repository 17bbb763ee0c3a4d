#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/layers.hpp"
#include "model/layers/layer.hpp"
#include "runtime/tensor_checker.hpp"

namespace lockstep::nn {

/// What a layer takes.
struct InputRule {
  /// Of the last dimension; with `is_multiple`, what divides it.
  Index width = 1;
  bool is_multiple = true;
  Index least_dimensions = 0;
  std::optional<DType> dtype{};
};

/// A forward pass, as its backward needs it.
struct SavedForward {
  Batch batch;
  DType dtype = DType::fp32;
  Shape input_shape;
  Shape output_shape;
  std::shared_ptr<const Buffer> tokens{};
};

/// Runs one of the trainer's own layers on a caller's tensors, and owns its parameters.
class LayerCore final : public ParamAccess {
 public:
  explicit LayerCore(Context context) : context_(std::move(context)) {}
  ~LayerCore() override;

  /// With a gradient of zeros. Those of two or more dimensions decay.
  ParamId add_parameter(std::string name, const Shape& shape, DType dtype,
                        std::span<const float> values);
  ParamId add_parameter(Parameter parameter);
  void set_layer(std::unique_ptr<lockstep::Layer> layer, const InputRule& rule);
  const std::vector<Parameter>& parameters() const { return parameters_; }

  Tensor forward(const Tensor& input, Mode mode);
  /// For a layer that reads tokens in place of an input.
  Tensor forward(const Shape& shape, const std::vector<Token>& tokens, Mode mode);
  Tensor backward(const Tensor& output_grad);
  ForwardContext forward_context(const SavedForward& saved, Mode mode);

  const Shape& shape(ParamId id) const override {
    return std::get<Tensor>(parameters_[id].value).shape;
  }
  /// The caller freezes a parameter in a list of its own, which the layer never sees.
  bool requires_grad(ParamId /*id*/) const override { return true; }
  GradientSlot gradient(ParamId id) override {
    return {matrix_view(std::get<Tensor>(parameters_[id].grad)), true};
  }
  /// Layer::backward_and_reduce() tells the optimizer, once the whole layer is done.
  void gradient_ready(ParamId /*id*/) override {}

 private:
  TensorView lend_weight(ParamId id) override {
    return matrix_view(std::get<Tensor>(parameters_[id].value));
  }

  Tensor run_forward(SavedForward saved, Activation input, Mode mode);

  Context context_;
  std::vector<Parameter> parameters_;
  std::unique_ptr<lockstep::Layer> layer_;
  InputRule rule_;
  std::optional<SavedForward> awaiting_backward_;
};

/// Recycled memory that holds the ids.
std::shared_ptr<const Buffer> upload_ids(ContextState& state, const std::vector<Token>& ids);
[[noreturn]] void reject_early_backward();

}  // namespace lockstep::nn
