#include "lockstep/pieces.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/device_array.hpp"
#include "kernels/adamw_coefficients.hpp"
#include "optim/option_checks.hpp"
#include "optim/rules/adamw_reference.hpp"
#include "runtime/tensor_checker.hpp"

namespace lockstep {
namespace {

std::vector<TensorView> admit_gradients(TensorChecker& checker,
                                        const std::vector<Tensor>& gradients, Access access) {
  std::vector<TensorView> views;
  views.reserve(gradients.size());
  for (const Tensor& gradient : gradients) {
    views.push_back(checker.admit(gradient, fmt::format("gradient {}", views.size()), access));
  }
  checker.require_apart();
  return views;
}

BlockArray as_blocks(TensorView view) { return {view.data, view.dtype}; }

GradientStatistics measure(ContextState& state, const std::vector<TensorView>& gradients) {
  // The blocks of gradient i start at firsts[i].
  std::vector<Index> firsts{0};
  for (const TensorView& gradient : gradients)
    firsts.push_back(firsts.back() + Blocks::of_array(gradient.size()).count);
  const auto space = state.borrow<BlockStats>(firsts.back());
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    state.optimizer_ops().analyse({Blocks::of_array(gradients[i].size()), as_blocks(gradients[i]),
                                   space->as<BlockStats>() + firsts[i]},
                                  state.stream());
  }

  GradientStatistics found;
  double sum_squares = 0;
  for (Index block = 0;
       const BlockStats& stats : download(state.stream(), space->as<BlockStats>(), firsts.back())) {
    sum_squares += stats.sum_squares;
    found.largest = std::max(found.largest, stats.largest);
    if (found.finite && !std::isfinite(stats.sum_squares)) {
      found.finite = false;
      found.first_bad = std::ranges::upper_bound(firsts, block) - firsts.begin() - 1;
    }
    ++block;
  }
  found.norm = std::sqrt(sum_squares);
  if (!found.finite) found.largest = found.norm;
  return found;
}

/// Returns the count of updates after the step.
std::uint64_t check_step(const AdamW& adamw, const UpdateStep& step) {
  validate(adamw);
  validate_gradient_scale(step.gradient_scale);
  require<OptionError>(step.clip_factor > 0 && step.clip_factor <= 1,
                       "`clip_factor` must be above 0 and at most 1, not {}", step.clip_factor);
  if (step.skip) return step.updates;
  require<StepOverflowError>(step.updates < std::numeric_limits<std::uint64_t>::max(),
                             "the count of updates would overflow 64 bits");
  return step.updates + 1;
}

AdamWArgs admit_update(TensorChecker& checker, const UpdateTensors& tensors, std::size_t index,
                       bool amsgrad) {
  const auto name = [index](std::string_view field) {
    return fmt::format("{} of tensor {}", field, index);
  };
  const TensorView value = checker.admit(tensors.value, name("the value"), Access::write);
  const TensorView grad = checker.admit(tensors.grad, name("the gradient"), Access::read);
  if (tensors.grad.shape != tensors.value.shape) {
    reject<MismatchError>("tensor {} has the shape {}, and its gradient {}", index,
                          format_shape(tensors.value.shape), format_shape(tensors.grad.shape));
  }
  require<StateError>(tensors.v_max.has_value() == amsgrad,
                      "tensor {} must have v_max with AMSGrad, and only then", index);
  require<StateError>(!tensors.master || value.dtype != DType::fp32,
                      "tensor {} is fp32, and so its own master", index);

  const auto admit_state = [&](const Tensor& state, std::string_view field) {
    const TensorView view = checker.admit(state, name(field), Access::write);
    if (state.dtype != DType::fp32 || state.shape != tensors.value.shape) {
      reject<StateError>("{} must be fp32 {}, not {} {}", name(field),
                         format_shape(tensors.value.shape), name_of(state.dtype),
                         format_shape(state.shape));
    }
    return as_blocks(view);
  };
  return {.blocks = Blocks::of_array(value.size()),
          .coefficients = nullptr,
          .gradients = as_blocks(grad),
          .weights = as_blocks(value),
          .m = admit_state(tensors.m, "m"),
          .v = admit_state(tensors.v, "v"),
          .v_max = tensors.v_max ? admit_state(*tensors.v_max, "v_max") : BlockArray{},
          .master = tensors.master ? admit_state(*tensors.master, "the master") : BlockArray{}};
}

void require_apart(const ReferenceTensors& tensors) {
  std::array<std::span<const double>, 5> arrays{tensors.value, tensors.grad, tensors.m, tensors.v,
                                                tensors.v_max};
  std::ranges::sort(arrays, {}, &std::span<const double>::data);
  const double* end = nullptr;
  for (const auto array : arrays) {
    if (array.empty()) continue;
    require<TensorError>(!std::less{}(array.data(), end), "two of the arrays overlap");
    end = array.data() + array.size();
  }
}

}  // namespace

GradientStatistics measure_gradients(const Context& context, const std::vector<Tensor>& gradients) {
  TensorChecker checker(context);
  return measure(internals_of(context), admit_gradients(checker, gradients, Access::read));
}

GradientStatistics unscale_gradients(const Context& context, const std::vector<Tensor>& gradients,
                                     double gradient_scale) {
  validate_gradient_scale(gradient_scale);
  TensorChecker checker(context);
  ContextState& state = internals_of(context);
  const std::vector<TensorView> views = admit_gradients(checker, gradients, Access::write);
  // What was not finite stays so, since the divisor is: one look afterwards covers both values.
  for (const TensorView& view : views)
    state.optimizer_ops().divide(view, static_cast<float>(gradient_scale), state.stream());
  return measure(state, views);
}

UpdateCoefficients adamw_coefficients(const AdamW& adamw, const UpdateStep& step) {
  const std::uint64_t update = check_step(adamw, step);
  if (step.skip) return {};
  return update_coefficients(adamw, update, 1 / step.gradient_scale, step.clip_factor);
}

std::uint64_t adamw_update(const Context& context, const std::vector<UpdateTensors>& tensors,
                           const AdamW& adamw, const UpdateStep& step) {
  const UpdateCoefficients coefficients = adamw_coefficients(adamw, step);
  TensorChecker checker(context);
  std::vector<AdamWArgs> updates;
  updates.reserve(tensors.size());
  for (const UpdateTensors& each : tensors)
    updates.push_back(admit_update(checker, each, updates.size(), adamw.amsgrad));
  checker.require_apart();
  if (step.skip) return step.updates;

  ContextState& state = internals_of(context);
  const auto space = state.borrow<UpdateCoefficients>(1);
  state.optimizer_ops().store({coefficients, space->as<UpdateCoefficients>()}, state.stream());
  for (AdamWArgs& args : updates) {
    args.coefficients = space->as<UpdateCoefficients>();
    state.optimizer_ops().adamw(args, state.stream());
  }
  return step.updates + 1;
}

std::uint64_t reference_update(const ReferenceTensors& tensors, const AdamW& adamw,
                               const UpdateStep& step) {
  const std::uint64_t updates = check_step(adamw, step);
  const auto& [value, grad, m, v, v_max] = tensors;
  require<MismatchError>(grad.size() == value.size(),
                         "the value has {} elements, and its gradient {}", value.size(),
                         grad.size());
  require<StateError>(m.size() == value.size() && v.size() == value.size(),
                      "m and v must have {} elements, not {} and {}", value.size(), m.size(),
                      v.size());
  require<StateError>(v_max.size() == (adamw.amsgrad ? value.size() : 0),
                      "v_max must be as long as the value with AMSGrad, and empty without");
  require_apart(tensors);
  if (step.skip) return updates;

  const reference::AdamWUpdate update(adamw, updates);
  for (std::size_t i = 0; i < value.size(); ++i) {
    const double gradient = grad[i] / step.gradient_scale * step.clip_factor;
    m[i] = update.m(m[i], gradient).value;
    v[i] = update.v(v[i], gradient).value;
    if (adamw.amsgrad) v_max[i] = std::max(v[i], v_max[i]);
    value[i] = update.master(value[i], m[i], adamw.amsgrad ? v_max[i] : v[i]).value;
  }
  return updates;
}

}  // namespace lockstep
