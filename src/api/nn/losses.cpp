#include "lockstep/losses.hpp"

#include <algorithm>
#include <optional>

#include "api/nn/layer_core.hpp"

namespace lockstep::nn {

class Loss::Impl {
 public:
  Impl(Context context, Kind kind, Total total)
      : context_(std::move(context)), kind_(kind), total_(total) {}

  void set_target(const Tensor& target) {
    const TensorChecker checker(context_);
    if (kind_ == Kind::squared_error) {
      checker.check(target, "the target", Access::read);
      target_ = Target{target};
      return;
    }
    const std::vector<Token> labels = read_ids(target, "the target");
    auto memory = upload_ids(internals_of(context_), labels);
    void* data = memory->data();
    target_ = Target{
        {.data = data, .dtype = DType::int32, .shape = target.shape, .memory = std::move(memory)},
        labels.empty() ? 0 : std::ranges::max(labels)};
  }

  Tensor forward(const Tensor& prediction, Mode mode) {
    if (!target_) throw UsageError("a loss needs set_target() before a forward pass");
    const TensorChecker checker(context_);
    checker.check(prediction, "the prediction", Access::read);
    require_fit(prediction, *target_);
    const SavedForward saved{prediction, target_->tensor, new_tally()};
    run(saved, nullptr, {});
    if (mode == Mode::training) awaiting_backward_ = saved;
    return share_of(saved, nullptr);
  }

  Tensor backward(const Tensor& scale) {
    if (!awaiting_backward_) reject_early_backward();
    SavedForward saved = *awaiting_backward_;
    const TensorChecker checker(context_);
    const TensorView factor = checker.check(scale, "the loss scale", Access::read);
    require<MismatchError>(factor.size() == 1 && factor.dtype == DType::fp32,
                           "the loss scale must be one fp32 value");
    awaiting_backward_.reset();

    const Tensor seed = share_of(saved, factor.as<float>());
    Tensor grad = context_.empty(saved.prediction.shape, saved.prediction.dtype);
    saved.tally = new_tally();
    run(saved, static_cast<const float*>(seed.data), matrix_view(grad));
    return grad;
  }

 private:
  struct Target {
    Tensor tensor;
    Token largest_label = 0;
  };

  struct SavedForward {
    Tensor prediction;
    Tensor target;
    std::shared_ptr<const Buffer> tally;
  };

  void require_fit(const Tensor& prediction, const Target& target) const {
    Shape fitting = target.tensor.shape;
    const Index classes = matrix_view(prediction).cols;
    if (kind_ == Kind::cross_entropy) fitting.push_back(classes);
    if (prediction.shape != fitting) {
      reject<MismatchError>("a prediction of the shape {} does not fit a target of the shape {}",
                            format_shape(prediction.shape), format_shape(target.tensor.shape));
    }
    require<MismatchError>(kind_ == Kind::squared_error || target.largest_label < classes,
                           "the label {} is outside the {} classes", target.largest_label, classes);
  }

  std::shared_ptr<const Buffer> new_tally() const {
    auto tally = internals_of(context_).borrow<LossTally>(1);
    internals_of(context_).stream().zero(tally->data(), sizeof(LossTally));
    return tally;
  }

  /// With a `seed`, it writes the gradient too.
  void run(const SavedForward& saved, const float* seed, TensorView grad) const {
    const ContextState& state = internals_of(context_);
    TensorView prediction = matrix_view(saved.prediction);
    auto* tally = saved.tally->as<LossTally>();
    if (prediction.size() == 0) return;
    if (kind_ == Kind::squared_error) {
      return state.model_ops().squared_error(
          {prediction, matrix_view(saved.target), tally, seed, grad}, state.stream());
    }
    if (seed != nullptr) {  // The kernel turns logits into their gradient in place.
      state.stream().copy(grad.data, prediction.data, prediction.bytes());
      prediction = grad;
    }
    state.model_ops().cross_entropy(
        {prediction, static_cast<const Token*>(saved.target.data), tally, seed}, state.stream());
  }

  /// `value`, or else the loss, as it counts toward the total.
  Tensor share_of(const SavedForward& saved, const float* value) const {
    Tensor share = context_.empty({});
    internals_of(context_).model_ops().tally_share(
        {saved.tally->as<LossTally>(), value, total_ == Total::mean,
         static_cast<float*>(share.data)},
        internals_of(context_).stream());
    return share;
  }

  Context context_;
  Kind kind_;
  Total total_;
  std::optional<Target> target_;
  std::optional<SavedForward> awaiting_backward_;
};

Loss::Loss(const Context& context, Kind kind, Total total)
    : Layer(context), impl_(std::make_unique<Impl>(context, kind, total)) {}
Loss::Loss(Loss&&) noexcept = default;
Loss::~Loss() = default;

void Loss::set_target(const Tensor& target) { impl_->set_target(target); }
Tensor Loss::forward(const Tensor& prediction, Mode mode) {
  return impl_->forward(prediction, mode);
}
Tensor Loss::backward(const Tensor& scale) { return impl_->backward(scale); }

}  // namespace lockstep::nn
