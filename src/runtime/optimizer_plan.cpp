#include "runtime/optimizer_plan.hpp"

#include <algorithm>
#include <limits>
#include <set>
#include <string_view>
#include <utility>

#include "optim/layout/lay_out.hpp"
#include "optim/option_checks.hpp"
#include "optim/rules/adamw.hpp"
#include "optim/rules/muon.hpp"
#include "optim/verify/reference_check.hpp"
#include "runtime/tensor_checker.hpp"

namespace lockstep {
namespace {

/// A value or a gradient, whoever owns it.
struct Array {
  Shape shape;
  DType dtype;
  Owner owner;
  void* data;
  Index padding = 0;
};

Array admit_array(const Flat& flat, const std::string& name, TensorChecker& /*checker*/) {
  check_shape_and_dtype(flat.shape, flat.dtype, name);
  constexpr Index kMostPadding = Index{1} << 40;
  require<TensorError>(flat.padding >= 0 && flat.padding <= kMostPadding,
                       "the padding of {} must be from 0 to 2^40, not {}", name, flat.padding);
  return {flat.shape, flat.dtype, Owner::optimizer, nullptr, flat.padding};
}

Array admit_array(const Tensor& tensor, const std::string& name, TensorChecker& checker) {
  checker.admit(tensor, name, Access::write);
  return {tensor.shape, tensor.dtype, Owner::caller, tensor.data};
}

Array admit_gradient(const Parameter& parameter, const Shape& shape, const Options& options,
                     TensorChecker& checker) {
  const std::string name = "the gradient of " + parameter.name;
  if (const auto* own = std::get_if<Tensor>(&parameter.grad))
    return admit_array(*own, name, checker);
  if (const auto* flat = std::get_if<Flat>(&parameter.grad))
    return admit_array(*flat, name, checker);

  const DType dtype = std::get<Lent>(parameter.grad).dtype;
  check_shape_and_dtype(shape, dtype, name);
  require<TensorError>(parameter.uses == 1, "{} is Lent, and so has one use", name);
  require<OptionError>(options.reduction != Reduction::allreduce,
                       "`reduction` must be scatter or ordered, since {} is Lent", name);
  return {shape, dtype, Owner::caller_per_step, nullptr};
}

const UpdateRule& rule_for(const TensorPlan& tensor, const Options& options) {
  const std::int32_t group = tensor.options.group;
  const GroupSettings settings =
      resolve(group == 0 ? Group{} : options.groups[group - 1], options.adamw);
  if (settings.rule == Rule::adamw) return adamw_rule(settings.amsgrad, options.moment_dtype);
  require<TensorError>(tensor.shape.size() == 2,
                       "Muon is for matrices, and {} has the shape {}; give it a group with AdamW",
                       tensor.name, format_shape(tensor.shape));
  return muon_rule(tensor.format.weight_dtype == DType::fp32 ? DType::fp32 : DType::bf16,
                   options.moment_dtype);
}

TensorPlan plan_tensor(const Parameter& parameter, const Options& options, TensorChecker& checker) {
  const std::string& name = parameter.name;
  require<TensorError>(parameter.uses > 0, "{} must have at least one use", name);
  const std::optional<std::int32_t> group = find_group(options, parameter.group);
  if (!group)
    reject<OptionError>("`groups` has none named {}, which {} asks for", parameter.group, name);

  const Array value = std::visit(
      [&](const auto& array) { return admit_array(array, "the value of " + name, checker); },
      parameter.value);
  TensorPlan plan{.name = name,
                  .shape = value.shape,
                  .format = {.weight_dtype = value.dtype, .weights = value.owner},
                  .options = {*group, parameter.decay, parameter.frozen},
                  .uses = parameter.uses,
                  .weights = value.data,
                  .padding = value.padding,
                  .unit = parameter.unit,
                  .saved = parameter.saved};
  if (parameter.frozen) return plan;
  require<TensorError>(parameter.saved, "{} is trained, and so must be `saved`", name);

  const Array grad = admit_gradient(parameter, value.shape, options, checker);
  if (grad.shape != value.shape) {
    reject<MismatchError>("{} has the shape {}, and its gradient {}", name,
                          format_shape(value.shape), format_shape(grad.shape));
  }
  plan.gradients = grad.data;
  plan.padding = std::max(value.padding, grad.padding);
  plan.format.gradient_dtype = grad.dtype;
  plan.format.gradients = grad.owner;
  plan.format.master = parameter.master && value.dtype != DType::fp32;
  plan.format.rule = &rule_for(plan, options);
  return plan;
}

}  // namespace

ParamLayout plan_layout(const Runtime& runtime, const std::vector<Parameter>& parameters,
                        const Options& options) {
  validate(options);
  require<TensorError>(std::ssize(parameters) <= std::numeric_limits<ParamId>::max(),
                       "there are too many parameters");
  TensorChecker checker(runtime.context());
  std::set<std::string_view> names;
  std::vector<TensorPlan> tensors;
  std::optional<Index> last_unit;
  for (const Parameter& parameter : parameters) {
    require<TensorError>(!parameter.name.empty(), "parameter {} has no name", tensors.size());
    require<TensorError>(names.insert(parameter.name).second,
                         "two parameters are named {}; list a tied one once, with all its uses",
                         parameter.name);
    require<TensorError>(
        !parameter.unit || parameter.unit >= last_unit,
        "the unit of {} is lower than that of one before it; list them in forward order",
        parameter.name);
    if (parameter.unit) last_unit = parameter.unit;
    tensors.push_back(plan_tensor(parameter, options, checker));
    require<OptionError>(
        !options.defer_gather ||
            !internals_of(runtime.context()).layer_weights().contains(tensors.back().weights),
        "`defer_gather` cannot be used with the layer of {}, which would not wait for its weight",
        parameter.name);
  }
  checker.require_apart();
  return lay_out(std::move(tensors), options, runtime.world().size(), runtime.backend().sizes);
}

MemoryNeed memory_need(const ParamLayout& layout, const Options& options) {
  const Index state = Storage::bytes(layout, options) + Storage::staging_bytes(layout, options);
  return {static_cast<double>(state + bytes_of<LossTally>(options.tallies)),
          static_cast<double>(ReferenceCheck::snapshot_bytes(layout, options))};
}

std::string stage_that_fits(const Runtime& runtime, const std::vector<Parameter>& parameters,
                            Options options, double other_bytes) {
  const auto fits = [&] {
    return runtime.room_beside(memory_need(plan_layout(runtime, parameters, options), options)) >=
           other_bytes;
  };
  if (fits()) return {};
  if (options.reduction == Reduction::allreduce) options.reduction = Reduction::scatter;
  const bool has_groups = std::exchange(options.shard_ranks, 0) > 0;
  options.sharded = true;
  for (int stage = std::max(1, zero_stage(options)); stage <= 3; ++stage) {
    options.zero = stage;
    if (fits())
      return fmt::format("`zero` {}{} would make it fit; or ", stage,
                         has_groups ? " with no `shard_ranks`" : "");
  }
  return {};
}

}  // namespace lockstep
