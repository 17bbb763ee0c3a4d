#include "lockstep/sharded_adamw.hpp"

#include <fmt/ranges.h>

#include <array>
#include <map>
#include <set>

#include "api/optimizer_settings.hpp"
#include "api/report_source.hpp"
#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"
#include "checkpoint/state_hash.hpp"
#include "checkpoint/weight_export.hpp"
#include "comm/activity.hpp"
#include "optim/rules/adamw.hpp"
#include "optim/step_engine.hpp"
#include "optim/store/state_transfer.hpp"
#include "optim/store/whole_tensors.hpp"
#include "runtime/optimizer_internals.hpp"
#include "runtime/optimizer_plan.hpp"
#include "runtime/tensor_checker.hpp"

namespace lockstep {
namespace {

/// The caller's description if there is one, which keeps that memory alive if Lockstep made it.
Tensor tensor_at(const auto& given, TensorView place, const Shape& shape) {
  if (const Tensor* own = std::get_if<Tensor>(&given)) return *own;
  return {.data = place.data, .dtype = place.dtype, .shape = shape, .capacity = place.size()};
}

ParamLayout agreed_layout(const Runtime& runtime, const std::vector<Parameter>& parameters,
                          const Options& options) {
  const HostGroup& world = runtime.world();
  ParamLayout layout =
      world.run_and_sync_errors([&] { return plan_layout(runtime, parameters, options); });
  world.require_agreement(facts_of(layout, options));
  world.run_and_sync_errors([&] {
    runtime.require_room(
        memory_need(layout, options), "the optimizer's state",
        stage_that_fits(runtime, parameters, options, 0) + "use more hosts or GPUs");
  });
  return layout;
}

}  // namespace

class ShardedAdamW::Impl {
 public:
  Impl(World in, std::vector<Parameter> given, ParamLayout layout, const Options& options)
      : world(std::move(in)),
        parameters(std::move(given)),
        communicator(runtime_of(world).make_communicator(layout.ranks())),
        engine(runtime_of(world).step_context(*communicator), std::move(layout), options),
        loss_scale(view(
            static_cast<const float*>(&engine.counts().counters_on_device()->loss_scale), {})) {
    ReportSource source{world.context(), engine.results(), {}};
    bool any_is_callers = false;
    for (ParamId id = 0; id < std::ssize(parameters); ++id) {
      Parameter& parameter = parameters[id];
      const TensorPlan& plan = engine.layout().tensors()[id];
      parameter.value = tensor_at(parameter.value, engine.weights(id), plan.shape);
      if (plan.format.gradients != Owner::caller_per_step)
        parameter.grad = tensor_at(parameter.grad, engine.gradients(id), plan.shape);
      ids.emplace(parameter.name, id);
      if (plan.gradients != nullptr && element_count(plan.shape) > 0)
        ids_by_gradient.emplace(plan.gradients, id);
      source.names.push_back(parameter.name);
      any_is_callers |= plan.format.weights == Owner::caller;
      if (plan.format.weights == Owner::optimizer && element_count(plan.shape) > 0)
        without_values.insert(id);
    }
    reports = std::make_shared<const ReportSource>(std::move(source));
    if (any_is_callers) engine.broadcast_weights();
  }

  DeviceScope enter() const { return DeviceScope(runtime_of(world).device()); }
  const HostGroup& ranks() const { return runtime_of(world).world(); }

  const Parameter& parameter(ParamId id) const {
    require<MismatchError>(id >= 0 && id < std::ssize(parameters),
                           "there is no parameter {} among {}", id, parameters.size());
    return parameters[id];
  }

  void require_not_lent(ParamId id) const {
    require<UsageError>(!std::holds_alternative<Lent>(parameter(id).grad),
                        "the gradient of {} is Lent, and is for lend_gradient()",
                        parameter(id).name);
  }

  /// Collective, so that ranks which name different state never exchange it.
  /// Returns its name.
  std::string_view agree_on(std::string_view verb, Quantity quantity, ParamId id) const {
    ranks().require_agreement(
        {fmt::format("a {} of quantity {} of parameter {}", verb, static_cast<int>(quantity), id)});
    return state_name(quantity, id);
  }

  std::string_view state_name(Quantity quantity, ParamId id) const {
    parameter(id);
    const auto number = static_cast<std::size_t>(quantity);
    constexpr std::array kNames{"master", "m", "v", "v_max", "momentum"};
    if (number >= kNames.size())
      throw StateError(fmt::format("there is no quantity number {}", number), Reach::all_ranks);
    const Format& format = engine.layout().tensors()[id].format;
    if (quantity == Quantity::v_max &&
        format.rule == &adamw_rule(false, engine.options().moment_dtype))
      throw StateError(parameters[id].name + " has no v_max, which is for AMSGrad",
                       Reach::all_ranks);
    return kNames[number];
  }

  std::vector<ParamId> agree_on_order(const std::string& call,
                                      std::span<const ParamId> order) const {
    ranks().require_agreement({call, fmt::format("the order {}", fmt::join(order, " "))});
    std::vector<ParamId> all(order.begin(), order.end());
    for (ParamId id = 0; order.empty() && id < std::ssize(parameters); ++id) all.push_back(id);
    std::set<ParamId> seen;
    for (const ParamId id : all)
      require<MismatchError>(seen.insert(id).second, "`order` has {} twice", parameter(id).name);
    return all;
  }

  checkpoint::Settings settings() {
    return settings_of(engine.layout(), engine.groups().options());
  }

  bool has_sharded_weights() const { return engine.storage().context().stage == 3; }

  void require_whole_weights(std::string_view call) const {
    if (!has_sharded_weights()) return;
    throw UsageError(
        fmt::format(
            "under `zero` 3 no rank has whole weights; use write() or initialize() in place of {}",
            call),
        Reach::all_ranks);
  }

  void note_load() {
    std::erase_if(without_values, [&](ParamId id) { return parameters[id].saved; });
  }

  void require_values() const {
    if (without_values.empty()) return;
    throw UsageError(fmt::format("{} is Flat, and has been given no value; call write(), or fill "
                                 "weight() and call broadcast_weights()",
                                 parameters[*without_values.begin()].name),
                     Reach::all_ranks);
  }

  World world;
  /// All but Lent gradients are Tensors here. They come before the engine, which waits for its work
  /// as it ends.
  std::vector<Parameter> parameters;
  std::unique_ptr<Communicator> communicator;
  StepEngine engine;
  Tensor loss_scale;
  std::map<std::string, ParamId, std::less<>> ids;
  std::map<const void*, ParamId> ids_by_gradient;
  std::set<ParamId> without_values;
  std::shared_ptr<const ReportSource> reports;
};

ShardedAdamW::ShardedAdamW(const World& world, const std::vector<Parameter>& parameters,
                           const Options& options) {
  const DeviceScope scope(runtime_of(world).device());
  impl_ = std::make_unique<Impl>(world, parameters,
                                 agreed_layout(runtime_of(world), parameters, options), options);
}

ShardedAdamW::ShardedAdamW(ShardedAdamW&&) noexcept = default;
ShardedAdamW& ShardedAdamW::operator=(ShardedAdamW&&) noexcept = default;
ShardedAdamW::~ShardedAdamW() = default;

StepReport ShardedAdamW::step(const StepOptions& options) {
  const DeviceScope scope = impl_->enter();
  impl_->require_values();
  return detail::Access::report(impl_->reports, impl_->engine.step(options));
}

void ShardedAdamW::capture_step() {
  const DeviceScope scope = impl_->enter();
  require<DeviceError>(impl_->world.context().gpu().has_value(),
                       "only a step on a GPU can be captured");
  impl_->require_values();
  impl_->engine.capture_step();
}

StepReport ShardedAdamW::count_replay() {
  const DeviceScope scope = impl_->enter();
  return detail::Access::report(impl_->reports, impl_->engine.count_replay());
}

ParamId ShardedAdamW::id_of(std::string_view name) const {
  const auto found = impl_->ids.find(name);
  require<MismatchError>(found != impl_->ids.end(), "no parameter is named {}", name);
  return found->second;
}

const Tensor& ShardedAdamW::weight(ParamId id) {
  const Tensor& value = acquire_weight(id);
  release_weight(id);
  return value;
}

void ShardedAdamW::release_weight(ParamId id) {
  impl_->parameter(id);
  impl_->engine.release_weight(id);
}

void ShardedAdamW::end_inference() {
  const DeviceScope scope = impl_->enter();
  impl_->engine.end_inference();
}

const Tensor& ShardedAdamW::acquire_weight(ParamId id) {
  const DeviceScope scope = impl_->enter();
  const auto& value = std::get<Tensor>(impl_->parameter(id).value);
  impl_->engine.acquire_weight(id);
  return value;
}

const Tensor& ShardedAdamW::gradient(ParamId id) const {
  const Parameter& parameter = impl_->parameter(id);
  require<UsageError>(!parameter.frozen, "{} is frozen, and has no gradient", parameter.name);
  impl_->require_not_lent(id);
  const DeviceScope scope = impl_->enter();
  impl_->engine.acquire_gradient(id);
  return std::get<Tensor>(parameter.grad);
}

void ShardedAdamW::finish_gradient(ParamId id) {
  const DeviceScope scope = impl_->enter();
  impl_->require_not_lent(id);
  if (!impl_->parameter(id).frozen) impl_->engine.finish_gradient(id);
}

void ShardedAdamW::lend_gradient(ParamId id, const Tensor& gradient) {
  const DeviceScope scope = impl_->enter();
  const std::string name = "the gradient of " + impl_->parameter(id).name;
  const TensorPlan& plan = impl_->engine.layout().tensors()[id];
  require<UsageError>(plan.format.gradients == Owner::caller_per_step, "{} is not Lent", name);
  TensorChecker(impl_->world.context()).check(gradient, name, Access::read);
  if (gradient.shape != plan.shape || gradient.dtype != plan.format.gradient_dtype) {
    reject<MismatchError>("{} must be {} {}, not {} {}", name, name_of(plan.format.gradient_dtype),
                          format_shape(plan.shape), name_of(gradient.dtype),
                          format_shape(gradient.shape));
  }
  impl_->engine.lend_gradient(id, gradient.data);
}

std::vector<ParamId> ShardedAdamW::reclaim_gradients() {
  const DeviceScope scope = impl_->enter();
  return impl_->engine.reclaim_gradients();
}

void ShardedAdamW::no_gradient(ParamId id) {
  const DeviceScope scope = impl_->enter();
  if (!impl_->parameter(id).frozen) impl_->engine.no_gradient(id);
}

void ShardedAdamW::end_micro_batch() {
  const DeviceScope scope = impl_->enter();
  impl_->engine.end_micro_batch();
}

void ShardedAdamW::begin_audit() {
  const DeviceScope scope = impl_->enter();
  impl_->ranks().require_agreement({"an audit"});
  impl_->engine.begin_audit();
}

std::vector<int> ShardedAdamW::end_audit() {
  const DeviceScope scope = impl_->enter();
  return impl_->engine.end_audit();
}

void ShardedAdamW::zero_gradients() {
  const DeviceScope scope = impl_->enter();
  impl_->engine.zero_gradients();
}

const Tensor& ShardedAdamW::loss_scale() const { return impl_->loss_scale; }
LossTally* ShardedAdamW::tally(Index index) const { return impl_->engine.tally(index); }

void ShardedAdamW::set_lr(double lr) { set({.lr = lr}); }

void ShardedAdamW::set(const Group& changes) {
  const DeviceScope scope = impl_->enter();
  impl_->engine.groups().set(changes);
}

std::uint64_t ShardedAdamW::step_count() const {
  const DeviceScope scope = impl_->enter();
  return impl_->engine.counts().counters().updates;
}

std::vector<std::uint64_t> ShardedAdamW::update_counts() const {
  const DeviceScope scope = impl_->enter();
  return impl_->engine.counts().update_counts();
}

void ShardedAdamW::set_counts(std::uint64_t step_count,
                              std::span<const std::uint64_t> update_counts) {
  const DeviceScope scope = impl_->enter();
  std::vector<std::string> facts{fmt::format("a step count of {}", step_count)};
  impl_->ranks().run_and_sync_errors([&] {
    require<StateError>(update_counts.size() == impl_->parameters.size(),
                        "there are {} update counts for {} parameters", update_counts.size(),
                        impl_->parameters.size());
  });
  for (std::size_t id = 0; id < update_counts.size(); ++id) {
    facts.push_back(fmt::format("{} updates of {}", update_counts[id], impl_->parameters[id].name));
  }
  impl_->ranks().require_agreement(facts);
  impl_->engine.settled_state().counts().set_counts(step_count,
                                                    {update_counts.begin(), update_counts.end()});
}

void ShardedAdamW::reset() {
  const DeviceScope scope = impl_->enter();
  impl_->ranks().require_agreement({"a reset"});
  impl_->engine.settled_state().reset();
}

std::vector<float> ShardedAdamW::read(Quantity quantity, ParamId id) const {
  const DeviceScope scope = impl_->enter();
  const std::string_view name = impl_->agree_on("read", quantity, id);
  return read_whole(impl_->engine.settled_state(), name, id);
}

std::vector<float> ShardedAdamW::read_replica(Quantity quantity, ParamId id) const {
  const DeviceScope scope = impl_->enter();
  return lockstep::read_replica(impl_->engine.settled_state(), impl_->state_name(quantity, id), id);
}

void ShardedAdamW::write(Quantity quantity, ParamId id, std::span<const float> values) {
  const DeviceScope scope = impl_->enter();
  const std::string_view name = impl_->agree_on("write", quantity, id);
  write_whole(
      impl_->has_sharded_weights() ? impl_->engine.state_to_load() : impl_->engine.settled_state(),
      name, id, values);
  if (quantity == Quantity::master) impl_->without_values.erase(id);
}

void ShardedAdamW::initialize(const std::function<void(ParamId, Index, std::span<float>)>& fill) {
  const DeviceScope scope = impl_->enter();
  const SlowWork slow("the loading of the first weights");
  const StateView& state = impl_->engine.state_to_load();
  impl_->ranks().run_and_sync_errors([&] { fill_masters(state, fill); });
  impl_->engine.share_loaded_weights();
  impl_->without_values.clear();
}

void ShardedAdamW::broadcast_weights() {
  const DeviceScope scope = impl_->enter();
  impl_->require_whole_weights("broadcast_weights()");
  impl_->engine.broadcast_weights();
  impl_->without_values.clear();
}

void ShardedAdamW::adopt_weight(ParamId id) {
  const DeviceScope scope = impl_->enter();
  impl_->require_whole_weights("adopt_weight()");
  require<UsageError>(!impl_->engine.storage().shares_weights(),
                      "with `share_weights`, a change to {} needs broadcast_weights()",
                      impl_->parameter(id).name);
  take_masters_from_weight(impl_->engine.settled_state(), id);
  impl_->without_values.erase(id);
}

void ShardedAdamW::take_state(ShardedAdamW& earlier, std::span<const ParamId> sources) {
  const DeviceScope scope = impl_->enter();
  require<UsageError>(&earlier != this && &earlier.impl_->ranks() == &impl_->ranks(),
                      "take_state() needs another optimizer of the same world");
  impl_->require_whole_weights("take_state()");
  impl_->require_values();
  impl_->ranks().require_agreement({fmt::format("state from {}", fmt::join(sources, " "))});
  const StateView& from = earlier.impl_->engine.state_to_read();
  transfer_state(from, impl_->engine.state_to_load(), sources);
  impl_->engine.resume();
}

std::unique_ptr<PlannedSave> ShardedAdamW::plan_save(const std::filesystem::path& path,
                                                     std::string_view extra) const {
  const DeviceScope scope = impl_->enter();
  impl_->require_values();
  impl_->ranks().require_agreement({"a save to " + path.string()});
  return checkpoint::plan_save(impl_->engine.state_to_save(), path, impl_->settings(), extra);
}

void ShardedAdamW::save(const std::filesystem::path& path, std::string_view extra) const {
  const DeviceScope scope = impl_->enter();
  plan_save(path, extra)->write(impl_->ranks());
}

Loaded ShardedAdamW::load(const std::filesystem::path& path) {
  const DeviceScope scope = impl_->enter();
  impl_->ranks().require_agreement({"a load from " + path.string()});
  Loaded loaded = checkpoint::load(impl_->engine.state_to_load(), path, impl_->settings());
  impl_->engine.resume();
  impl_->note_load();
  return loaded;
}

void ShardedAdamW::load_weights(const std::filesystem::path& path) {
  const DeviceScope scope = impl_->enter();
  impl_->ranks().require_agreement({"a load of weights from " + path.string()});
  const SlowWork slow("the loading of a checkpoint");
  checkpoint::load_weights(impl_->engine.state_to_load(), path);
  impl_->engine.share_loaded_weights();
  impl_->note_load();
}

void ShardedAdamW::export_weights(const std::filesystem::path& folder,
                                  std::span<const ParamId> order, Index shard_bytes) const {
  const DeviceScope scope = impl_->enter();
  impl_->require_values();
  const std::vector<ParamId> ids = impl_->agree_on_order(
      fmt::format("an export to {} in shards of {}", folder.string(), shard_bytes), order);
  if (shard_bytes <= 0)
    throw OptionError(fmt::format("`shard_bytes` must be positive, not {}", shard_bytes),
                      Reach::all_ranks);
  checkpoint::export_weights(impl_->engine.state_to_read(), folder, ids, shard_bytes);
}

std::string ShardedAdamW::state_hash(std::span<const ParamId> order) const {
  const DeviceScope scope = impl_->enter();
  const std::vector<ParamId> ids = impl_->agree_on_order("a hash", order);
  return checkpoint::state_hash(impl_->engine.state_to_read(), ids);
}

Diagnostics ShardedAdamW::diagnostics() const {
  const StepEngine& engine = impl_->engine;
  return {
      .state_bytes = engine.storage().bytes(),
      .staging_bytes = Storage::staging_bytes(engine.layout(), impl_->engine.groups().options()) +
                       impl_->communicator->staging_bytes(),
      .transport = impl_->communicator->transport(),
      .reference_checks = engine.reference_checks(),
      .shares_weights = engine.storage().shares_weights()};
}

std::optional<ParamId> detail::OptimizerInternals::find_by_gradient(const Tensor& gradient) const {
  const auto found = optimizer.impl_->ids_by_gradient.find(gradient.data);
  if (found == optimizer.impl_->ids_by_gradient.end() ||
      optimizer.impl_->engine.layout().tensors()[found->second].shape != gradient.shape)
    return std::nullopt;
  return found->second;
}

bool detail::OptimizerInternals::has_claimed_gradient(ParamId id) const {
  optimizer.impl_->parameter(id);
  return optimizer.impl_->engine.has_claimed_gradient(id);
}

bool detail::OptimizerInternals::is_frozen(ParamId id) const {
  return optimizer.impl_->parameter(id).frozen;
}
int detail::OptimizerInternals::zero_stage() const {
  return optimizer.impl_->engine.storage().context().stage;
}

bool detail::OptimizerInternals::is_followed_by_next(ParamId id) const {
  optimizer.impl_->parameter(id);
  const ParamLayout& layout = optimizer.impl_->engine.layout();
  if (id + 1 == layout.tensor_count()) return false;
  const TensorPlan& first = layout.tensors()[id];
  const TensorPlan& second = layout.tensors()[id + 1];
  const Index end = layout.elements_of(id).end;
  const bool is_flat =
      first.format.weights == Owner::optimizer && first.format.gradients == Owner::optimizer;
  return is_flat && first.format == second.format && first.unit == second.unit && end > 0 &&
         end == layout.elements_of(id + 1).begin &&
         (layout.units().empty() || layout.bucket_at(end - 1) == layout.bucket_at(end));
}

}  // namespace lockstep
