#include <map>
#include <typeinfo>
#include <utility>

#include "api/nn/layer_core.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "model/layers/containers.hpp"
#include "runtime/optimizer_internals.hpp"

namespace lockstep::nn {
namespace {

/// A new tensor: either term may be one that a layer has kept.
Tensor sum_of(const Context& context, const Tensor& skipped, const Tensor& branch) {
  const TensorChecker checker(context);
  const TensorView addend = checker.check(skipped, "the input of a residual", Access::read);
  const TensorView result =
      checker.check(branch, "the output of a residual's layers", Access::read);
  if (branch.shape != skipped.shape || branch.dtype != skipped.dtype) {
    reject<MismatchError>("a residual cannot add {} {} to {} {}", name_of(skipped.dtype),
                          format_shape(skipped.shape), name_of(branch.dtype),
                          format_shape(branch.shape));
  }
  Tensor sum = context.empty(branch.shape, branch.dtype);
  const ContextState& state = internals_of(context);
  state.stream().copy(sum.data, result.data, result.bytes());
  state.model_ops().add(addend, matrix_view(sum), state.stream());
  return sum;
}

/// The containers never look at what they hand on, so it needs no more than the caller's tensor.
Activation carrying(Tensor tensor) {
  return {.view = {}, .memory = {}, .tensor = std::make_shared<const Tensor>(std::move(tensor))};
}

/// What a container tells its layers about the backward pass under way.
struct BackwardState {
  bool is_awaited = false;
  /// Set by backward_and_reduce().
  ShardedAdamW* optimizer = nullptr;
};

/// A public layer, as the model's containers take it. Without one, it hands its input on.
class Child final : public lockstep::Layer {
 public:
  Child(const Context& context, nn::Layer* layer, BackwardState& backward)
      : context_(context), layer_(layer), backward_(backward) {}

  Activation forward(const ForwardContext& context, Activation input) override {
    if (layer_ == nullptr) return input;
    return carrying(
        layer_->forward(*input.tensor, context.training ? Mode::training : Mode::inference));
  }

  Activation backward(const ForwardContext& /*context*/, Activation output_grad) override {
    if (layer_ != nullptr) {
      ShardedAdamW* optimizer = backward_.optimizer;
      output_grad = carrying(optimizer != nullptr
                                 ? layer_->backward_and_reduce(*output_grad.tensor, *optimizer)
                                 : layer_->backward(*output_grad.tensor));
    }
    backward_.is_awaited = false;  // Not before: the last layer may refuse its argument.
    return output_grad;
  }

  Activation forward_plus(const ForwardContext& context, Activation input,
                          const Activation& addend) override {
    return carrying(sum_of(context_, *addend.tensor, *forward(context, std::move(input)).tensor));
  }
  Activation backward_plus(const ForwardContext& context, Activation output_grad,
                           const Activation& addend) override {
    return carrying(
        sum_of(context_, *addend.tensor, *backward(context, std::move(output_grad)).tensor));
  }

 private:
  const Context& context_;
  nn::Layer* layer_;
  BackwardState& backward_;
};

}  // namespace

/// Runs public layers in the containers that the trainer's models are built of.
class ContainerCore {
 public:
  explicit ContainerCore(const Context& context) : context_(context), no_parameters_(context) {
    sequential().add<Child>(context_, nullptr, backward_);  // So that a Residual may be empty.
  }

  lockstep::Sequential& sequential() { return residual_.branch(); }
  lockstep::Residual& residual() { return residual_; }
  const std::vector<std::unique_ptr<Layer>>& layers() const { return layers_; }

  Layer& add(std::unique_ptr<Layer> layer) {
    backward_.is_awaited = false;
    Layer& added = *layers_.emplace_back(std::move(layer));
    sequential().add<Child>(context_, &added, backward_);
    return added;
  }

  Tensor forward(lockstep::Layer& container, const Tensor& input, Mode mode) {
    // A forward pass that fails half-way leaves the layers with parts of two.
    if (mode == Mode::training) backward_.is_awaited = false;
    const Activation output =
        container.forward(no_parameters_.forward_context({}, mode), carrying(input));
    if (mode == Mode::training) backward_.is_awaited = true;
    return *output.tensor;
  }

  Tensor backward(lockstep::Layer& container, const Tensor& output_grad) {
    backward_.optimizer = std::exchange(next_optimizer_, nullptr);
    if (!backward_.is_awaited) reject_early_backward();
    return *container
                .backward(no_parameters_.forward_context({}, Mode::training), carrying(output_grad))
                .tensor;
  }

  void reduce_in_next_backward(ShardedAdamW& optimizer) { next_optimizer_ = &optimizer; }

 private:
  Context context_;
  /// Each layer has its own.
  LayerCore no_parameters_;
  std::vector<std::unique_ptr<Layer>> layers_;
  BackwardState backward_;
  ShardedAdamW* next_optimizer_ = nullptr;
  lockstep::Residual residual_;
};

const std::vector<std::unique_ptr<Layer>>* Internals::layers_in(const Layer& layer) {
  if (typeid(layer) != typeid(Sequential) && typeid(layer) != typeid(Residual)) return nullptr;
  return &static_cast<const Sequential&>(layer).core_->layers();
}

Tensor Layer::backward_and_reduce(const Tensor& output_grad, ShardedAdamW& optimizer) {
  if (Internals::layers_in(*this) != nullptr) {
    static_cast<Sequential&>(*this).core_->reduce_in_next_backward(optimizer);
    return backward(output_grad);
  }
  Tensor input_grad = backward(output_grad);
  for (const Parameter& parameter : parameters()) {
    const Tensor* grad = std::get_if<Tensor>(&parameter.grad);
    const std::optional<ParamId> id =
        grad != nullptr ? detail::OptimizerInternals{optimizer}.find_by_gradient(*grad)
                        : std::nullopt;
    for (int use = 0; id && use < parameter.uses; ++use) optimizer.finish_gradient(*id);
  }
  return input_grad;
}

void Layer::zero_gradients() const {
  const TensorChecker checker(context_);
  std::vector<TensorView> gradients;
  for (const Parameter& parameter : parameters()) {
    const Tensor* grad = std::get_if<Tensor>(&parameter.grad);
    if (parameter.frozen && (grad == nullptr || grad->data == nullptr)) continue;
    if (grad == nullptr)
      reject<TensorError>("the gradient of {} is Flat or Lent, and so not the layer's to zero",
                          parameter.name);
    gradients.push_back(checker.check(*grad, "the gradient of " + parameter.name, Access::write));
  }
  for (const TensorView& gradient : gradients)
    internals_of(context_).stream().zero(gradient.data, gradient.bytes());
}

Sequential::Sequential(Context context)
    : Layer(std::move(context)), core_(std::make_unique<ContainerCore>(this->context())) {}
Sequential::Sequential(Sequential&&) noexcept = default;
Sequential::~Sequential() = default;

Layer& Sequential::add(std::unique_ptr<Layer> layer) {
  require(layer != nullptr, "the layer to add is null");
  require<DeviceError>(layer->context() == context(),
                       "layer {} has another context, and so another device or stream",
                       core_->layers().size());
  return core_->add(std::move(layer));
}

Tensor Sequential::forward(const Tensor& input, Mode mode) {
  return core_->forward(core_->sequential(), input, mode);
}

Tensor Sequential::backward(const Tensor& output_grad) {
  return core_->backward(core_->sequential(), output_grad);
}

std::vector<Parameter> Sequential::parameters() const {
  std::vector<Parameter> all;
  std::map<std::pair<const void*, const void*>, std::size_t> seen;
  for (std::size_t index = 0; index < core_->layers().size(); ++index) {
    for (Parameter& parameter : core_->layers()[index]->parameters()) {
      const Tensor* value = std::get_if<Tensor>(&parameter.value);
      const Tensor* grad = std::get_if<Tensor>(&parameter.grad);
      if (value != nullptr && grad != nullptr && value->data != nullptr) {
        // If only one of the two is shared, the optimizer must see that, and refuse it.
        const auto [first, is_new] = seen.emplace(std::pair(value->data, grad->data), all.size());
        if (!is_new) {
          all[first->second].uses += parameter.uses;
          continue;
        }
      }
      parameter.name = fmt::format("{}.{}", index, parameter.name);
      all.push_back(std::move(parameter));
    }
  }
  return all;
}

Tensor Residual::forward(const Tensor& input, Mode mode) {
  return core_->forward(core_->residual(), input, mode);
}

Tensor Residual::backward(const Tensor& output_grad) {
  return core_->backward(core_->residual(), output_grad);
}

}  // namespace lockstep::nn
