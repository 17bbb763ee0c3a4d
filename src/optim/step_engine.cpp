#include "optim/step_engine.hpp"

#include <algorithm>
#include <utility>

#include "comm/activity.hpp"
#include "core/error.hpp"
#include "optim/option_checks.hpp"
#include "optim/store/whole_tensors.hpp"
#include "optim/verify/replica_check.hpp"

namespace lockstep {
namespace {

std::unique_ptr<Stream> make_side_stream(const StepContext& context) {
  // On the CPU it is a thread, which sends messages.
  const bool allowed = context.device.ordinal() || context.world.job().allows_threads();
  return context.world.size() > 1 && allowed ? context.device.create_stream() : nullptr;
}

}  // namespace

StepEngine::StepEngine(const StepContext& context, ParamLayout layout, const Options& options)
    : context_(context),
      options_(options),
      layout_(std::move(layout)),
      side_stream_(make_side_stream(context)),
      comm_stream_(side_stream_ ? *side_stream_ : context.stream),
      groups_(context, options),
      storage_(context, layout_, options),
      guard_(context, layout_, groups_),
      reducer_(storage_, comm_stream_, guard_.ledger(), options),
      schedule_(storage_, comm_stream_, reducer_),
      all_gather_(storage_, comm_stream_),
      state_(storage_, guard_.counts()),
      check_(context, {layout_, options_, groups_, storage_, reducer_, schedule_, guard_.ledger(),
                       state_, updaters_}) {
  reducer_.before_launch = [this](Index bucket) {
    if (is_check_due() && !context_.stream.is_capturing())
      check_.copy_gradients(current_step(), bucket);
  };
  const std::vector<const UpdateRule*> rules = layout_.rules();
  for (const UpdateRule* rule : rules)
    updaters_.push_back(
        rule->make_updater({context, storage_, comm_stream_}, guard_.update_plan()));
  for (const Segment& segment : layout_.segments()) {
    if (!segment.format.frozen())
      updater_of_.push_back(
          updaters_[std::ranges::find(rules, segment.format.rule) - rules.begin()].get());
  }
}

Index StepEngine::step(const StepOptions& step) {
  validate(step, options_);
  require_no_audit();
  require<UsageError>(!context_.stream.is_capturing(), "during a capture, call capture_step()");
  if (!step.skip) require_micro_batches_ended();
  schedule_.require_no_lease();
  require<UsageError>(
      !has_rounds(options_) || reducer_.terms_in_round() > 0 || !schedule_.has_begun(),
      "a weight was acquired after the last micro-batch, so end_inference() must come first");
  context_.device.throw_if_failed();
  guard_.counts().reserve_update();
  note_step(current_step());
  end_remaining_rounds();
  reducer_.mark_missing_grads();
  if (is_comparison_due()) compare_replicas();
  const bool checked = is_check_due();
  if (checked) check_.take_snapshot(current_step(), step);

  reduce_and_decide(step);
  const Index ticket = guard_.publish();
  update_and_all_gather();
  if (checked || !options_.defer_gather) all_gather_.await_all();

  if (checked) check_.verify(current_step(), results()->read(ticket));
  ++steps_;
  return ticket;
}

void StepEngine::capture_step() {
  require<UsageError>(zero_stage(options_) < 2, "a step cannot be captured under `zero` 2 or 3");
  require<UsageError>(!options_.defer_gather, "a captured step cannot defer its all-gather");
  require<UsageError>(!reducer_.has_lent_gradients(), "a captured step cannot have Lent gradients");
  require<UsageError>(context_.stream.is_capturing(), "the stream is not being captured");
  validate(StepOptions{}, options_);
  require_no_audit();
  require_micro_batches_ended();
  end_remaining_rounds();
  reduce_and_decide({});
  update_and_all_gather();
  all_gather_.await_all();
  was_captured_ = true;
}

Index StepEngine::count_replay() {
  require<UsageError>(was_captured_ && !context_.stream.is_capturing(),
                      "count_replay() is for after a replay of capture_step()");
  require<UsageError>(!reducer_.has_begun(),
                      "finish_gradient() and no_gradient() belong inside the capture");
  context_.device.throw_if_failed();
  guard_.counts().reserve_update();
  note_step(current_step());
  if (is_check_due()) check_.force_next_check();
  ++steps_;
  return guard_.publish();
}

void StepEngine::finish_gradient(ParamId id) {
  note_step(current_step());
  reducer_.finish_use(id);
  launch_ready();
}

void StepEngine::no_gradient(ParamId id) {
  reducer_.mark_missing(id);
  launch_ready();
}

void StepEngine::acquire_gradient(ParamId id) {
  reducer_.require_unfinished(id);
  schedule_.acquire_gradient(id);
}

void StepEngine::acquire_weight(ParamId id) {
  all_gather_.await(id);
  if (zero_stage(options_) < 3) return;
  schedule_.acquire_weight(id);
  launch_ready();
}

void StepEngine::lend_gradient(ParamId id, void* address) {
  require<UsageError>(!context_.stream.is_capturing(), "a gradient cannot be lent in a capture");
  reducer_.require_unfinished(id);
  if (const auto& store = storage_.of_tensor(id).gradients) store->lend(id, address);
  finish_gradient(id);
}

std::vector<ParamId> StepEngine::reclaim_gradients() {
  // Otherwise the update, or the check, may read them where they lie.
  return has_rounds(options_) ? reducer_.reclaim() : std::vector<ParamId>();
}

void StepEngine::end_micro_batch() {
  require<UsageError>(has_rounds(options_),
                      "end_micro_batch() is for an ordered `reduction`, or `zero` 2 or 3");
  require_no_audit();
  schedule_.require_no_lease();
  reducer_.require_term();
  note_step(current_step());
  end_round();
  if (!reducer_.has_term()) end_remaining_rounds();
}

void StepEngine::end_inference() {
  schedule_.require_no_lease();
  schedule_.finish_inference();
}

void StepEngine::begin_audit() {
  require_between_steps();
  reducer_.begin_audit(audit_);
}

std::vector<int> StepEngine::end_audit() {
  require<UsageError>(reducer_.is_auditing(), "end_audit() needs begin_audit() before it");
  schedule_.require_no_lease();
  reducer_.mark_missing_grads();
  schedule_.finish_round();
  reducer_.end_audit();
  return audit_.find_odd_ranks();
}

void StepEngine::require_no_audit() const {
  require<UsageError>(!reducer_.is_auditing(),
                      "an audit has begun, so end_audit() must come first");
}

void StepEngine::end_round() {
  const Index terms = reducer_.terms_in_round();
  reducer_.mark_missing_grads();
  schedule_.finish_round();
  reducer_.end_round();
  if (is_check_due() && !context_.stream.is_capturing()) check_.add_round(current_step(), terms);
}

void StepEngine::require_micro_batches_ended() const {
  require<UsageError>(options_.micro_batches == 0 || !reducer_.has_term(),
                      "rank {} must call end_micro_batch() after each of its share of the {} "
                      "`micro_batches`",
                      context_.world.rank(), options_.micro_batches);
}

void StepEngine::end_remaining_rounds() {
  // A rank that has no micro-batch in a round still owns a shard of it.
  while (has_rounds(options_) && reducer_.terms_in_round() > 0) end_round();
}

void StepEngine::reduce_and_decide(const StepOptions& step) {
  const Phase phase(context_.device, Work::norm);
  guard_.enter(step);
  if (!has_rounds(options_)) schedule_.finish_round();
  reducer_.complete();
  guard_.decide(step, reducer_.terms());
}

void StepEngine::update_and_all_gather() {
  const Phase phase(context_.device, Work::update);
  schedule_.empty_pools();
  for (const auto& updater : updaters_) updater->prepare();
  // A skipped step queues the same work, so that the host never branches on what the device found.
  if (layout_.ranks() == 1) {
    // With no all-gather to overlap, one launch takes all of a segment's buckets.
    for (const Segment& segment : layout_.segments()) {
      if (!segment.format.frozen()) update(segment.elements);
    }
    return;
  }
  for (const Index bucket : all_gather_.order()) {
    update(storage_.context().held(bucket));
    all_gather_.start(bucket);
  }
}

void StepEngine::update(Range held) {
  updater_of_[layout_.segment_at(held.begin)]->apply(storage_.update_arrays(held));
}

void StepEngine::launch_ready() {
  // Without a stream of its own, a collective would block until the other ranks came.
  if (!options_.overlap || (!side_stream_ && context_.world.size() > 1)) return;
  // A check and a comparison are collectives too, and must not find the ranks at different buckets.
  // With rounds, they come after the last.
  if (zero_stage(options_) >= 2 || (!is_check_due() && !is_comparison_due()))
    schedule_.launch_ready();
}

bool StepEngine::is_comparison_due() const {
  return options_.compare_every > 0 && current_step() % options_.compare_every == 0;
}

void StepEngine::zero_gradients() {
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) reducer_.require_unfinished(id);
  for (const SegmentStores& stores : storage_.segments()) {
    if (stores.gradients) stores.gradients->zero();
  }
}

LossTally* StepEngine::tally(Index index) const {
  require<MismatchError>(index >= 0 && index < options_.tallies,
                         "there is no tally {}, since `tallies` is {}", index, options_.tallies);
  return guard_.ledger().tallies() + index;
}

const StateView& StepEngine::settled_state() {
  all_gather_.await_all();
  return state_;
}

void StepEngine::require_between_steps() const {
  context_.world.run_and_sync_errors([&] {
    require_no_audit();
    require<UsageError>(!reducer_.has_begun(),
                        "a gradient has been finished, so step() must come first");
    require<UsageError>(!schedule_.has_begun(),
                        "a weight has been acquired, so step() or end_inference() must come first");
  });
}

void StepEngine::broadcast_weights() {
  require_between_steps();
  all_gather_.broadcast();
  for (ParamId id = 0; id < layout_.tensor_count(); ++id)
    take_masters_from_weight(settled_state(), id);
  state_.meet_if_weights_are_shared();
}

void StepEngine::compare_replicas() {
  const Phase phase(context_.device, Work::check);
  lockstep::compare_replicas(settled_state());
}

const StateView& StepEngine::state_to_load() {
  require_between_steps();
  schedule_.empty_pools();
  return settled_state();
}

const StateView& StepEngine::state_to_read() {
  require_between_steps();
  return settled_state();
}

const StateView& StepEngine::state_to_save() {
  require_between_steps();
  compare_replicas();
  return state_;
}

void StepEngine::resume() {
  const SlowWork slow("the loading of a checkpoint");
  const StepCounters counters = counts().counters();
  steps_ = static_cast<Index>((counters.updates + counters.skips) % (1ULL << 62));
  check_.force_next_check();
  note_step(steps_);
  share_loaded_weights();
}

void StepEngine::share_loaded_weights() {
  for (const Index bucket : all_gather_.order()) all_gather_.start(bucket);
  if (!layout_.segments().empty() && layout_.segments().back().format.frozen())
    all_gather_.broadcast();
  all_gather_.await_all();
}

}  // namespace lockstep
