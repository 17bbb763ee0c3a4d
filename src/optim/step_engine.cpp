#include "optim/step_engine.hpp"

#include <algorithm>
#include <utility>

#include "comm/activity.hpp"
#include "core/error.hpp"
#include "optim/option_checks.hpp"
#include "optim/verify/replica_check.hpp"

namespace lockstep {
namespace {

std::vector<TensorRule> rules_of(const ParamLayout& layout) {
  std::vector<TensorRule> rules(layout.tensor_count());
  std::ranges::transform(layout.tensors(), rules.begin(), &TensorPlan::rule);
  return rules;
}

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
      traffic_(side_stream_ ? *side_stream_ : context.stream),
      groups_(context, options),
      rules_(context.device, context.stream, rules_of(layout_)),
      coefficients_(context.device, context.stream,
                    std::vector<UpdateCoefficients>(layout_.tensor_count())),
      result_(context.device, context.stream, {StepResult{}}),
      results_(std::make_shared<ResultRing>(context.device)),
      store_(context, layout_, options.sharded, options.share_weights),
      ledger_(context, layout_, options.tallies),
      reducer_(context, traffic_, layout_, store_, ledger_, options),
      gatherer_(context, traffic_, layout_, store_, options.sharded),
      state_(context, layout_, store_, options.loss_scaling),
      check_(context, {layout_, options_, groups_, store_, reducer_, ledger_, state_}) {
  options_.loss_scaling.initial = first_scale(options.loss_scaling);  // Kernels get no empty field.
}

Index StepEngine::step(const StepOptions& step) {
  validate(step, options_);
  require<UsageError>(!context_.stream.is_capturing(), "during a capture, call capture_step()");
  if (!step.skip) require_micro_batches_ended();
  context_.device.throw_if_failed();
  state_.reserve_update();
  note_step(current_step());
  end_remaining_rounds();
  reducer_.withdraw_unlent();
  if (is_comparison_due()) compare_replicas();
  const bool checked = is_check_due();
  if (checked) check_.take_snapshot(step);

  reduce_and_decide(step);
  const Index ticket = results_->push(result_.data(), context_.stream);
  update_and_gather();
  if (checked || !options_.defer_gather) gatherer_.await_all();

  if (checked) check_.verify(current_step(), results_->read(ticket));
  ++steps_;
  return ticket;
}

void StepEngine::capture_step() {
  require<UsageError>(!options_.defer_gather, "a captured step cannot defer its gather");
  require<UsageError>(!store_.has_lent_gradients(), "a captured step cannot have Lent gradients");
  require<UsageError>(context_.stream.is_capturing(), "the stream is not being captured");
  validate(StepOptions{}, options_);
  require_micro_batches_ended();
  end_remaining_rounds();
  reduce_and_decide({});
  update_and_gather();
  gatherer_.await_all();
  was_captured_ = true;
}

Index StepEngine::count_replay() {
  require<UsageError>(was_captured_ && !context_.stream.is_capturing(),
                      "count_replay() is for after a replay of capture_step()");
  require<UsageError>(!reducer_.has_begun(),
                      "finish_gradient() and no_gradient() belong inside the capture");
  context_.device.throw_if_failed();
  state_.reserve_update();
  note_step(current_step());
  if (is_check_due()) check_.owe();
  ++steps_;
  return results_->push(result_.data(), context_.stream);
}

void StepEngine::finish_gradient(ParamId id) {
  note_step(current_step());
  reducer_.finish_use(id, may_reduce_early());
}

void StepEngine::lend_gradient(ParamId id, void* address) {
  require<UsageError>(!context_.stream.is_capturing(), "a gradient cannot be lent in a capture");
  reducer_.require_unfinished(id);
  store_.lend_gradient(id, address);
  finish_gradient(id);
}

void StepEngine::end_micro_batch() {
  require<UsageError>(options_.reduction == Reduction::ordered,
                      "end_micro_batch() is for an ordered `reduction`");
  reducer_.require_term();
  note_step(current_step());
  end_round();
  if (!reducer_.has_term()) end_remaining_rounds();
}

void StepEngine::end_round() {
  if (is_check_due() && !context_.stream.is_capturing()) check_.add_round();
  reducer_.end_round();
}

void StepEngine::require_micro_batches_ended() const {
  require<UsageError>(options_.reduction != Reduction::ordered || !reducer_.has_term(),
                      "rank {} must call end_micro_batch() after each of its share of the {} "
                      "`micro_batches`",
                      context_.world.rank(), options_.micro_batches);
}

void StepEngine::end_remaining_rounds() {
  // A rank that has no micro-batch in a round still owns a shard of it.
  while (options_.reduction == Reduction::ordered && reducer_.terms_in_round() > 0) end_round();
}

void StepEngine::reduce_and_decide(const StepOptions& step) {
  const Phase phase(context_.device, Work::norm);
  ledger_.enter({.count = static_cast<double>(step.count.value_or(0)),
                 .wants_skip = step.skip ? 1.0 : 0.0,
                 .wants_stop = step.stop ? 1.0 : 0.0,
                 .busy_seconds = step.busy_seconds,
                 .step_fingerprint = fingerprint_of(step)},
                groups_.fingerprint_on_device());
  reducer_.complete();
  const bool is_counted = step.count || options_.tallies > 0;
  context_.ops.decide({.schedule = options_.schedule,
                       .loss_scaling = options_.loss_scaling,
                       .max_norm = options_.max_norm,
                       .nominal_count = is_counted ? options_.nominal_count : 0,
                       .terms = reducer_.terms(),
                       .gradient_scale = step.gradient_scale.value_or(0),
                       .groups = groups_.on_device(),
                       .ranks = layout_.ranks(),
                       .entries = ledger_.rank_entries(),
                       .blocks = store_.trained_blocks(),
                       .stats = ledger_.block_stats(),
                       .tally_count = options_.tallies,
                       .tallies = ledger_.tallies(),
                       .tensor_count = layout_.tensor_count(),
                       .rules = rules_.data(),
                       .ranks_without_gradient = ledger_.ranks_without_gradient(),
                       .update_counts = state_.update_counts().data(),
                       .coefficients = coefficients_.data(),
                       .counters = state_.counters().data(),
                       .result = result_.data()},
                      context_.stream);
  ledger_.clear();
}

void StepEngine::update_and_gather() {
  const Phase phase(context_.device, Work::update);
  // A skipped step queues the same work, so that the host never branches on what the device found.
  if (layout_.ranks() == 1) {
    // With no all-gather to overlap, one launch takes all of a segment's buckets.
    for (const Segment& segment : layout_.segments()) {
      if (!segment.format.frozen) update(segment.elements);
    }
    return;
  }
  for (const Index bucket : gatherer_.order()) {
    update(store_.held(bucket));
    gatherer_.gather(bucket);
  }
}

void StepEngine::update(Range held) {
  const auto array = [&](Role role) { return store_.array(role, held); };
  context_.ops.update(
      {.blocks = store_.blocks(held),
       .coefficients = coefficients_.data(),
       .gradients = array(store_.source_of(Role::sums, layout_.format_at(held.begin))),
       .weights = array(Role::weights),
       .m = array(Role::m),
       .v = array(Role::v),
       .v_max = array(Role::v_max),
       .master = array(Role::master)},
      context_.stream);
}

bool StepEngine::may_reduce_early() const {
  // Without a stream of its own, it would block until the other ranks came. And the check needs
  // each rank's gradients as they were before any reduction. A comparison is a collective, and
  // must not find the ranks at different buckets.
  return options_.overlap && (side_stream_ || layout_.ranks() == 1) && !is_check_due() &&
         !is_comparison_due();
}

bool StepEngine::is_comparison_due() const {
  return options_.compare_every > 0 && current_step() % options_.compare_every == 0;
}

void StepEngine::zero_gradients() {
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) reducer_.require_unfinished(id);
  store_.zero(Role::gradients);
}

LossTally* StepEngine::tally(Index index) const {
  require<MismatchError>(index >= 0 && index < options_.tallies,
                         "there is no tally {}, since `tallies` is {}", index, options_.tallies);
  return ledger_.tallies() + index;
}

TensorView StepEngine::view(Role role, ParamId id) const {
  const TensorView flat = store_.view(role, id, layout_.elements_of(id));
  return matrix_view(flat.data, flat.dtype, layout_.tensors()[id].shape);
}

AdamState& StepEngine::settled_state() {
  gatherer_.await_all();
  return state_;
}

void StepEngine::require_between_steps() const {
  context_.world.run_and_sync_errors([&] {
    require<UsageError>(!reducer_.has_begun(),
                        "a gradient has been finished, so step() must come first");
  });
}

void StepEngine::broadcast_weights() {
  require_between_steps();
  gatherer_.broadcast();
  settled_state().take_masters_from_weights();
}

void StepEngine::compare_replicas() {
  const Phase phase(context_.device, Work::check);
  lockstep::compare_replicas(context_, layout_, store_, settled_state(), options_.sharded);
}

void StepEngine::resume(const StepCounters& counters,
                        const std::vector<std::uint64_t>& update_counts) {
  state_.restore(counters, update_counts);
  steps_ = static_cast<Index>((counters.updates + counters.skips) % (1ULL << 62));
  check_.owe();
  note_step(steps_);
  for (const Index bucket : gatherer_.order()) gatherer_.gather(bucket);
  if (!layout_.segments().empty() && layout_.segments().back().format.frozen) gatherer_.broadcast();
  gatherer_.await_all();
}

}  // namespace lockstep
