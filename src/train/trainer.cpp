#include "train/trainer.hpp"

#include <algorithm>
#include <utility>

#include "comm/activity.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

Trainer::Trainer(const World& world, const TrainPlan& plan)
    : runtime_(runtime_of(world)),
      plan_(plan),
      phase_clocks_{PhaseClock(runtime_.device(), runtime_.stream()),
                    PhaseClock(runtime_.device(), runtime_.stream())},
      optimizer_(world, plan.parameters, plan.options),
      weights_(optimizer_, plan.parameters, has_rounds(plan.options)),
      runner_(runtime_, plan.source.model(), weights_, plan.settings.dtype,
              plan.micro_batch * plan.training.seq_len(), recompute_of(plan.settings)) {
  runtime_.enable_fast_paths(plan.settings.dtype);
}

void Trainer::start_afresh() {
  const Random random = Random(plan_.settings.seed).fork("weights");
  optimizer_.initialize([&](ParamId id, Index first, std::span<float> values) {
    plan_.source.fill(id, first, values, random);
  });
}

void Trainer::resume_from(const RunTotals& totals) { at_start_ = totals_ = totals; }

RunTotals Trainer::run(const Observer& observe, const CheckpointHooks& hooks) {
  clock_ = {};
  try {
    while (!is_over()) advance(observe, hooks);
  } catch (const Error& error) {
    // The last sound step belongs in the log of a run that has failed its check.
    if (error.reach() == Reach::all_ranks) catch_up(observe);
    throw;
  }
  if (plan_.validation && totals_.steps == plan_.settings.steps && !totals_.val_loss)
    totals_.val_loss = validate();
  return current_totals();
}

void Trainer::advance(const Observer& observe, const CheckpointHooks& hooks) {
  const TrainSettings& settings = plan_.settings;
  const Launched launched = launch_step({.stop = hooks.wants_stop && hooks.wants_stop()});
  catch_up(observe);
  const bool is_last = totals_.steps == settings.steps;
  totals_.val_loss.reset();
  if (plan_.validation && (is_last || is_due(settings.eval_every))) {
    totals_.val_loss = validate();
    read_step(launched, totals_.val_loss, observe);
  } else {
    unread_ = launched;
  }
  if (!is_over() && !is_due(settings.checkpoint_every)) return;

  catch_up(observe);
  // A run that has any checkpoint ends with one, so that it is never resumed from an earlier step.
  const bool wants_none = is_last && settings.checkpoint_every == 0 && at_start_.steps == 0;
  if (hooks.save && !wants_none) hooks.save(current_totals());
}

Trainer::Launched Trainer::launch_step(StepOptions options) {
  const Index step = ++totals_.steps;
  note_step(step);
  PhaseClock& clock = phase_clocks_[step % 2];
  const PhaseClock::Running running(clock);
  const HostGroup& world = runtime_.world();
  const Range windows{totals_.windows, totals_.windows + plan_.settings.global_batch};
  totals_.windows = windows.end;
  const Index micro_batches = plan_.micro_batches();
  for (Index index = world.rank(); index < micro_batches; index += world.size()) {
    weights_.begin_micro_batch(index + world.size() >= micro_batches);
    runner_.train(plan_.training, piece_of(windows, plan_.micro_batch, index),
                  {.tally = optimizer_.tally(index),
                   .loss_scale = static_cast<const float*>(optimizer_.loss_scale().data),
                   .token_weight = static_cast<float>(1 / plan_.options.nominal_count)});
    plan_.training.prefetch(
        piece_of({windows.end, windows.end + windows.size()}, plan_.micro_batch, index));
    weights_.end_micro_batch();
  }
  // A GPU has not got this far, and the host must not wait for it.
  options.busy_seconds = runtime_.on_gpu() ? last_busy_seconds_ : clock.read().busy();
  return {step, weights_.step(options), &clock};
}

void Trainer::catch_up(const Observer& observe) {
  if (const auto last = std::exchange(unread_, std::nullopt))
    read_step(*last, std::nullopt, observe);
}

double Trainer::validate() {
  const LossTally tally = plan_.validation ? runner_.evaluate(*plan_.validation) : LossTally{};
  return tally.loss / tally.count;
}

bool Trainer::is_over() const {
  const Index steps = plan_.settings.steps;
  return is_asked_to_stop_ ||
         totals_.steps >= std::min(steps, plan_.settings.stop_after.value_or(steps));
}

const RunTotals& Trainer::current_totals() {
  totals_.seconds = at_start_.seconds + clock_.seconds();
  totals_.reference_checks = at_start_.reference_checks + optimizer_.diagnostics().reference_checks;
  return totals_;
}

void Trainer::read_step(const Launched& launched, std::optional<double> val_loss,
                        const Observer& observe) {
  const StepReport& report = launched.report;
  std::string skip_cause;
  if (report.skipped()) {
    ++totals_.skipped_steps;
    skip_cause = describe(report.skip_reason());
    if (!report.bad_tensor().empty()) skip_cause += " in " + report.bad_tensor();
  }
  is_asked_to_stop_ |= report.stop_requested();
  totals_.final_skips = static_cast<Index>(report.skips_in_a_row());
  const PhaseSeconds phases = launched.clock->read();
  last_busy_seconds_ = phases.busy();
  const StepRecord record{launched.step, report, phases.total(), phases, val_loss, skip_cause};
  observe(record);
  require_progress(record);
}

void Trainer::require_progress(const StepRecord& record) const {
  const StepReport& report = record.report;
  if (std::cmp_less(report.skips_in_a_row(), plan_.settings.max_skips)) return;
  const LossScaling& scaling = plan_.options.loss_scaling;
  const bool scale_may_cure = scaling.dynamic && report.skip_reason() == SkipReason::not_finite &&
                              report.loss_scale() > static_cast<float>(scaling.floor);
  if (scale_may_cure) return;
  throw Error(
      fmt::format("gave up at step {} after {} skipped steps in a row (--max-skips): {}, at "
                  "loss scale {:g}",
                  record.step, report.skips_in_a_row(), record.skip_cause, report.loss_scale()),
      Reach::all_ranks);
}

}  // namespace lockstep
