#include "train/trainer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "comm/activity.hpp"
#include "lockstep/pieces.hpp"
#include "optim/option_checks.hpp"
#include "train/audit.hpp"
#include "train/step_costs.hpp"

namespace lockstep {

Trainer::Trainer(const World& world, const TrainPlan& plan)
    : runtime_(runtime_of(world)),
      plan_(plan),
      phase_clocks_{PhaseClock(runtime_.device(), runtime_.stream()),
                    PhaseClock(runtime_.device(), runtime_.stream())},
      optimizer_(world, plan.parameters, plan.options),
      weights_(optimizer_, plan.parameters, has_rounds(plan.options)),
      runner_(runtime_, plan.source.model(), weights_, plan.settings.dtype,
              plan.micro_batch * plan.seq_len(), recompute_of(plan.settings), plan.options.seed) {
  runtime_.enable_fast_paths(plan.settings.dtype);
  // An audit costs at most one step, and by default comes when a checkpoint would need one anyway.
  constexpr Index kUsualAuditPeriod = 500;
  const std::optional<Index> asked = plan.settings.audit_every;
  const std::string obstacle = obstacle_to_audits(runtime_, plan.settings.dtype);
  if (obstacle.empty()) {
    audit_period_ = asked.value_or(kUsualAuditPeriod);
  } else if (asked ? *asked > 0 : runtime_.world().size() > 1) {
    runtime_.notifier()("--audit-every is off, since " + obstacle);
  }
}

void Trainer::start_afresh() {
  if (std::exchange(has_first_weights_, true)) return;
  const Random random = Random(plan_.settings.seed).fork("weights");
  optimizer_.initialize([&](ParamId id, Index first, std::span<float> values) {
    plan_.source.fill(id, first, values, random);
  });
}

void Trainer::prepare_to_load() {
  if (plan_.source.config().lora.is_on()) start_afresh();
}

void Trainer::resume_from(const RunTotals& totals) {
  at_start_ = totals_ = totals;
  data_.start_at(totals.sequences, totals.sources);
  last_sequences_ = {totals.sequences, totals.sequences + plan_.settings.global_batch};
}

RunTotals Trainer::run(const Observer& observe, const CheckpointHooks& hooks) {
  clock_ = {};
  try {
    is_asked_to_stop_ = false;  // A stop needs a step to save.
    while (!is_over()) advance(observe, hooks);
  } catch (const Error& error) {
    // The last sound step belongs in the log of a run that has failed its check.
    if (error.reach() == Reach::all_ranks) catch_up(observe);
    throw;
  }
  // Of a run that was resumed at its end.
  if (totals_.steps == plan_.steps() && totals_.steps == at_start_.steps) {
    if (auto found = validate(hooks)) totals_.validation = std::move(found);
  }
  return current_totals();
}

void Trainer::advance(const Observer& observe, const CheckpointHooks& hooks) {
  const TrainSettings& settings = plan_.settings;
  const Launched launched = launch_step({.stop = hooks.wants_stop && hooks.wants_stop()});
  catch_up(observe);
  const bool is_last = totals_.steps == plan_.steps();
  totals_.validation.reset();
  if (!plan_.data.validation.empty() && (is_last || is_due(settings.eval_every))) {
    totals_.validation = validate(hooks);
    read_step(launched, totals_.validation, observe);
  } else {
    unread_ = launched;
  }
  const bool saves = is_over() || is_due(settings.checkpoint_every);
  // So no checkpoint and no export holds a step that came after the last clean audit.
  if (audit_period_ > 0 && (saves || is_due(audit_period_))) audit();
  if (!saves) return;

  catch_up(observe);
  // A run that has any checkpoint ends with one, so that it is never resumed from an earlier step.
  const bool wants_none =
      is_last && settings.checkpoint_every == 0 && at_start_.steps == 0 && !is_asked_to_stop_;
  if (hooks.save && !wants_none) hooks.save(current_totals());
}

Trainer::Launched Trainer::launch_step(StepOptions options) {
  const Index step = ++totals_.steps;
  note_step(step);
  PhaseClock& clock = phase_clocks_[step % 2];
  const PhaseClock::Running running(clock);
  const HostGroup& world = runtime_.world();
  const Range sequences{totals_.sequences, totals_.sequences + plan_.settings.global_batch};
  totals_.sequences = sequences.end;
  const Index micro_batches = plan_.micro_batches();
  options.skip = plan_.settings.skip_steps.contains(step);
  if (!options.skip) last_sequences_ = sequences;
  for (Index index = world.rank(); index < micro_batches; index += world.size()) {
    weights_.begin_micro_batch(index + world.size() >= micro_batches);
    if (!options.skip)
      compute(piece_of(sequences, plan_.micro_batch, index), {.tally = optimizer_.tally(index)});
    data_.prefetch(
        piece_of({sequences.end, sequences.end + sequences.size()}, plan_.micro_batch, index));
    weights_.end_micro_batch();
  }
  // A GPU has not got this far, and the host must not wait for it.
  options.busy_seconds = runtime_.on_gpu() ? last_busy_seconds_ : clock.read().busy();
  return {step, weights_.step(options), &clock, sequences};
}

void Trainer::compute(Range sequences, Objective objective) {
  objective.loss_scale = static_cast<const float*>(optimizer_.loss_scale().data);
  objective.token_weight = static_cast<float>(1 / plan_.options.nominal_count);
  runner_.train(data_, sequences, objective);
}

void Trainer::audit() {
  optimizer_.begin_audit();
  weights_.begin_micro_batch(true);
  compute(piece_of(last_sequences_, plan_.micro_batch, 0), {});
  std::vector<int> odd_ranks = weights_.end_audit();
  note_step(totals_.steps);
  if (!odd_ranks.empty()) throw AuditError(runtime_, totals_.steps, std::move(odd_ranks));
}

double Trainer::sample_loss() {
  const Index few = std::min<Index>(runtime_.world().size(), last_sequences_.size());
  // Under a mask, the first may have no target that counts.
  for (Index passed = 0; passed < data_.count(); passed += few) {
    const Index first = last_sequences_.begin + passed;
    const LossTally tally = runner_.loss_over(data_, {first, first + few});
    if (tally.count > 0) return tally.loss / tally.count;
  }
  return 0;
}

void Trainer::catch_up(const Observer& observe) {
  if (const auto last = std::exchange(unread_, std::nullopt))
    read_step(*last, std::nullopt, observe);
}

std::optional<Validation> Trainer::validate(const CheckpointHooks& hooks) {
  std::vector<double> losses;
  for (const Sequences& held_out : plan_.data.validation) {
    const std::optional<LossTally> tally =
        runner_.evaluate(held_out, {.is_interrupted = hooks.is_interrupted});
    is_asked_to_stop_ |= !tally;
    if (!tally) return std::nullopt;
    losses.push_back(tally->loss / tally->count);
  }
  if (losses.empty()) return std::nullopt;
  if (losses.size() == 1) return {{losses.front()}};
  return {{std::inner_product(losses.begin(), losses.end(), data_.shares().begin(), 0.0), losses}};
}

bool Trainer::is_over() const {
  const Index steps = plan_.steps();
  return is_asked_to_stop_ ||
         totals_.steps >= std::min(steps, plan_.settings.stop_after.value_or(steps));
}

const RunTotals& Trainer::current_totals() {
  totals_.seconds = at_start_.seconds + clock_.seconds();
  totals_.reference_checks = at_start_.reference_checks + optimizer_.diagnostics().reference_checks;
  totals_.sources = data_.places_at(totals_.sequences);
  return totals_;
}

void Trainer::read_step(const Launched& launched, std::optional<Validation> validation,
                        const Observer& observe) {
  const StepReport& report = launched.report;
  if (report.skipped()) ++totals_.skipped_steps;
  is_asked_to_stop_ |= report.stop_requested();
  const bool is_listed = report.skip_reason() == SkipReason::requested;
  if (!is_listed && report.skip_reason() != SkipReason::no_examples)
    totals_.final_skips = report.skipped() ? totals_.final_skips + 1 : 0;
  const PhaseSeconds phases = launched.clock->read();
  last_busy_seconds_ = phases.busy();
  const Index tokens = is_listed ? 0 : plan_.tokens_per_step();
  totals_.spent.tokens += tokens;
  totals_.spent.flops +=
      static_cast<double>(tokens) * flops_per_token(plan_.source.config(), plan_.seq_len()).total();
  const StepRecord record{
      launched.step,
      report,
      phases.total(),
      tokens,
      phases,
      std::move(validation),
      explain_skip(launched),
      totals_.spent,
      static_cast<double>(launched.sequences.end) / static_cast<double>(data_.count())};
  observe(record);
  require_progress(record);
}

std::string Trainer::explain_skip(const Launched& launched) {
  const StepReport& report = launched.report;
  if (report.skip_reason() == SkipReason::not_finite && !std::isfinite(report.loss())) {
    if (overflow_.empty()) overflow_ = find_overflow(launched.sequences);
    return fmt::format("{}, since the forward pass overflowed{}", describe(report.skip_reason()),
                       overflow_);
  }
  overflow_.clear();
  if (!report.skipped()) return {};
  if (report.skip_reason() == SkipReason::requested) return "listed in --skip-steps";
  const std::string tensor =
      report.last_bad_tensor().empty() ? report.bad_tensor() : report.last_bad_tensor();
  return describe(report.skip_reason()) + (tensor.empty() ? "" : " in " + tensor);
}

/// Runs the forward pass again, and looks at each layer's output. One more step may have been
/// applied by now.
std::string Trainer::find_overflow(Range sequences) {
  const SlowWork slow("the search for an overflow");
  const auto none = static_cast<ParamId>(plan_.parameters.size());
  ParamId first = none;
  const auto watch = [&](TensorView output) {
    if (weights_.last_acquired() >= first) return;
    const Tensor tensor{.data = output.data,
                        .dtype = output.dtype,
                        .shape = {output.size()},
                        .capacity = output.size()};
    if (!measure_gradients(runtime_.context(), {tensor}).finite) first = weights_.last_acquired();
  };
  const LossTally tally =
      runner_.evaluate(data_, {.positions = sequences, .watch = watch}).value_or(LossTally{});
  first = std::ranges::min(runtime_.world().all_gather(first));
  if (first == none) return std::isfinite(tally.loss) ? "" : " in the head";
  const std::string& name = plan_.parameters[first].name;
  return ", first in or just after " + name.substr(0, name.rfind('.'));
}

void Trainer::require_progress(const StepRecord& record) const {
  const StepReport& report = record.report;
  if (totals_.final_skips < plan_.settings.max_skips || report.count() == 0) return;
  const LossScaling& scaling = plan_.options.loss_scaling;
  const bool scale_may_cure = scaling.dynamic && report.skip_reason() == SkipReason::not_finite &&
                              std::isfinite(report.loss()) &&
                              report.loss_scale() > static_cast<float>(scaling.floor);
  if (scale_may_cure) return;
  throw TooManySkips(
      fmt::format("gave up at step {} after {} skipped steps in a row (--max-skips): {}, at "
                  "loss scale {:g}",
                  record.step, totals_.final_skips, record.skip_cause, report.loss_scale()),
      Reach::all_ranks);
}

}  // namespace lockstep
