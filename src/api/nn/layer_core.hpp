#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "api/nn/layer_parameters.hpp"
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
class LayerCore {
 public:
  explicit LayerCore(Context context) : context_(context), own_(std::move(context)) {}

  void set_layer(std::unique_ptr<lockstep::Layer> layer, const InputRule& rule);
  OwnParameters& own() { return own_; }
  ParamAccess& parameters() { return attached_ ? *attached_ : own_; }
  /// In place of its own.
  void attach(std::unique_ptr<ParamAccess> parameters) {
    attached_ = std::move(parameters);
    own_.clear();
  }
  bool is_attached() const { return attached_ != nullptr; }

  Tensor forward(const Tensor& input, Mode mode);
  /// For a layer that reads tokens in place of an input.
  Tensor forward(const Shape& shape, const std::vector<Token>& tokens, Mode mode);
  Tensor backward(const Tensor& output_grad);
  ForwardContext forward_context(const SavedForward& saved, Mode mode);

 private:
  Tensor run_forward(SavedForward saved, Activation input, Mode mode);

  Context context_;
  OwnParameters own_;
  std::unique_ptr<ParamAccess> attached_;
  std::unique_ptr<lockstep::Layer> layer_;
  InputRule rule_;
  std::optional<SavedForward> awaiting_backward_;
};

/// The library's way into its own layers.
struct Internals {
  /// Null but for a plain Sequential or Residual. A derived class may go on to change its layers'
  /// gradients, or run one of them twice.
  static const std::vector<std::unique_ptr<Layer>>* layers_in(const Layer& layer);
  /// Null but for a built-in layer.
  static LayerCore* core_of(const Layer& layer) {
    const auto* built_in = dynamic_cast<const BuiltInLayer*>(&layer);
    return built_in != nullptr ? built_in->core_.get() : nullptr;
  }
};

/// Recycled memory that holds the ids.
std::shared_ptr<const Buffer> upload_ids(ContextState& state, const std::vector<Token>& ids);
[[noreturn]] void reject_early_backward();

}  // namespace lockstep::nn
