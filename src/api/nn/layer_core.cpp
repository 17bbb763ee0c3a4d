#include "api/nn/layer_core.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::nn {
namespace {

/// The last of these dimensions is that of a sequence.
Batch batch_of(std::span<const Index> dimensions) {
  const Index seq_len = dimensions.empty() ? 1 : dimensions.back();
  return {.sequences = element_count({dimensions.begin(), dimensions.end()}) / seq_len,
          .seq_len = seq_len};
}

void require_elements(const Shape& shape) {
  if (element_count(shape) > 0) return;
  reject<TensorError>("the input has the empty shape {}; a rank without data runs no forward pass",
                      format_shape(shape));
}

Tensor tensor_of(const Activation& activation, const Shape& shape) {
  if (!activation.view.is_given()) return {};
  return {.data = activation.view.data,
          .dtype = activation.view.dtype,
          .shape = shape,
          .capacity = activation.view.size(),
          .memory = activation.memory};
}

/// Libraries such as cuDNN take only addresses that are aligned to 16 bytes.
Activation aligned(ContextState& state, TensorView view, const Tensor& tensor) {
  if (reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0)
    return {
        .view = view, .memory = tensor.memory, .tensor = std::make_shared<const Tensor>(tensor)};
  auto copy = state.borrow_bytes(view.bytes());
  state.stream().copy(copy->data(), view.data, view.bytes());
  view.data = copy->data();
  return {view, std::move(copy)};
}

}  // namespace

std::shared_ptr<const Buffer> upload_ids(ContextState& state, const std::vector<Token>& ids) {
  auto memory = state.borrow<Token>(std::ssize(ids));
  std::ranges::copy(ids, state.uploads().claim<Token>(std::ssize(ids)).begin());
  state.uploads().send(memory->data());
  return memory;
}

void reject_early_backward() {
  throw UsageError("backward needs a training forward pass before it");
}

void LayerCore::set_layer(std::unique_ptr<lockstep::Layer> layer, const InputRule& rule) {
  layer_ = std::move(layer);
  rule_ = rule;
}

ForwardContext LayerCore::forward_context(const SavedForward& saved, Mode mode) {
  ContextState& state = internals_of(context_);
  return {.stream = state.stream(),
          .ops = state.model_ops(),
          .parameters = parameters(),
          .pool = state.pool(),
          .dtype = saved.dtype,
          .batch = saved.batch,
          .objective = {},
          .training = mode == Mode::training,
          .most_tokens = size_class(saved.batch.size()),
          .logit_elements = state.backend().sizes.logit_elements};
}

Tensor LayerCore::forward(const Tensor& input, Mode mode) {
  const TensorChecker checker(context_);
  const TensorView view = checker.check(input, "the input", Access::read);
  require_elements(input.shape);
  require<MismatchError>(input.dtype == rule_.dtype.value_or(input.dtype),
                         "the input is {}, and the layer {}", name_of(input.dtype),
                         name_of(rule_.dtype.value_or(input.dtype)));
  if (std::ssize(input.shape) < rule_.least_dimensions ||
      (rule_.is_multiple ? view.cols % rule_.width != 0 : view.cols != rule_.width)) {
    reject<MismatchError>(
        "the input has the shape {}, and needs at least {} dimension(s), the last {}{}",
        format_shape(input.shape), rule_.least_dimensions,
        rule_.is_multiple ? "a multiple of " : "", rule_.width);
  }
  const auto rows = std::span(input.shape).first(input.shape.empty() ? 0 : input.shape.size() - 1);
  return run_forward({batch_of(rows), input.dtype, input.shape, input.shape},
                     aligned(internals_of(context_), view, input), mode);
}

Tensor LayerCore::forward(const Shape& shape, const std::vector<Token>& tokens, Mode mode) {
  const DeviceScope scope(internals_of(context_).device());
  require_elements(shape);
  SavedForward saved{batch_of(shape),
                     rule_.dtype.value_or(DType::fp32),
                     {},
                     shape,
                     upload_ids(internals_of(context_), tokens)};
  saved.batch.tokens = saved.tokens->as<Token>();
  saved.output_shape.push_back(0);
  return run_forward(std::move(saved), {}, mode);
}

Tensor LayerCore::run_forward(SavedForward saved, Activation input, Mode mode) {
  internals_of(context_).enable_fast_paths(saved.dtype);
  const Activation output = layer_->forward(forward_context(saved, mode), std::move(input));
  if (!saved.output_shape.empty()) saved.output_shape.back() = output.view.cols;
  Tensor result = tensor_of(output, saved.output_shape);
  if (mode == Mode::training) awaiting_backward_ = std::move(saved);
  return result;
}

Tensor LayerCore::backward(const Tensor& output_grad) {
  if (!awaiting_backward_) reject_early_backward();
  const SavedForward saved = *awaiting_backward_;
  const TensorChecker checker(context_);
  const TensorView view = checker.check(output_grad, "the output's gradient", Access::read);
  if (output_grad.shape != saved.output_shape || output_grad.dtype != saved.dtype) {
    reject<MismatchError>("the output was {} {}, and its gradient is {} {}", name_of(saved.dtype),
                          format_shape(saved.output_shape), name_of(output_grad.dtype),
                          format_shape(output_grad.shape));
  }
  awaiting_backward_.reset();
  return tensor_of(layer_->backward(forward_context(saved, Mode::training),
                                    aligned(internals_of(context_), view, output_grad)),
                   saved.input_shape);
}

}  // namespace lockstep::nn
