#include "train/trainer.hpp"

#include <utility>

#include "core/stopwatch.hpp"

namespace lockstep {

Trainer::Trainer(const Runtime& runtime, const TrainPlan& plan)
    : runtime_(runtime),
      plan_(plan),
      timers_{runtime.device().create_timer(), runtime.device().create_timer()},
      optimizer_(runtime.step_context(), plan.source.model().params.specs(), plan.step),
      runner_(runtime, plan.source.model(), optimizer_, plan.step.weight_dtype,
              plan.micro_batch * plan.training.seq_len()) {
  runtime.enable_fast_paths(plan.step.weight_dtype);
  const Random random = Random(plan.settings.seed).fork("weights");
  optimizer_.load_weights([&](ParamId id) { return plan.source.values_of(id, random); });
}

RunTotals Trainer::run(const Observer& observe) {
  const Stopwatch whole_run;
  // A result is read only once the next step is queued, so that the device never runs dry.
  std::optional<Launched> unread;
  const auto catch_up = [&] {
    if (const auto last = std::exchange(unread, std::nullopt))
      conclude(*last, std::nullopt, observe);
  };
  try {
    for (Index step = 1; step <= plan_.settings.steps; ++step) {
      const Launched launched = launch_step(step);
      catch_up();
      if (plan_.validation && is_validation_due(step)) {
        const LossTally tally = runner_.evaluate(*plan_.validation);
        totals_.val_loss = tally.loss / tally.tokens;
        conclude(launched, totals_.val_loss, observe);
      } else {
        unread = launched;
      }
    }
  } catch (const Error& error) {
    // The last sound step belongs in the log of a run that has failed its check.
    if (error.reach() == Reach::all_ranks) catch_up();
    throw;
  }
  catch_up();
  totals_.seconds = whole_run.seconds();
  return totals_;
}

Trainer::Launched Trainer::launch_step(Index step) {
  const Phase phase(runtime_.device(), "step");
  Timer& timer = *timers_[step % 2];
  timer.start(runtime_.stream());
  const World& world = runtime_.world();
  const Index batch = plan_.settings.global_batch;
  const Range windows{(step - 1) * batch, step * batch};
  const Index micro_batches = plan_.step.micro_batches;
  for (Index index = world.rank(); index < micro_batches; index += world.size()) {
    const bool last = index + world.size() >= micro_batches;
    optimizer_.begin_micro_batch(last ? MicroBatch::last : MicroBatch::more_follow);
    runner_.train(plan_.training, piece_of(windows, plan_.micro_batch, index),
                  {.tally = optimizer_.tally(index),
                   .loss_scale = optimizer_.loss_scale(),
                   .token_weight = static_cast<float>(1 / plan_.step.nominal_tokens)});
  }
  const StepReport report = optimizer_.step();
  timer.stop(runtime_.stream());
  return {step, report, &timer};
}

bool Trainer::is_validation_due(Index step) const {
  const Index period = plan_.settings.eval_every;
  return step == plan_.settings.steps || (period > 0 && step % period == 0);
}

void Trainer::conclude(const Launched& launched, std::optional<double> val_loss,
                       const Observer& observe) {
  StepRecord record{launched.step, launched.report.get(), launched.timer->seconds(), val_loss, {}};
  if (record.result.skipped()) {
    ++totals_.skipped_steps;
    record.skip_cause = describe(record.result.skip);
    const ParamId tensor = record.result.bad_tensor;
    if (tensor >= 0) record.skip_cause += " in " + optimizer_.layout().tensors()[tensor].name;
  }
  totals_.final_skips = static_cast<Index>(record.result.skips_in_a_row);
  observe(record);
  require_progress(record);
}

void Trainer::require_progress(const StepRecord& record) const {
  const StepResult& result = record.result;
  if (std::cmp_less(result.skips_in_a_row, plan_.settings.max_skips)) return;
  const LossScaling& scaling = plan_.step.adamw.loss_scaling;
  const bool scale_may_cure = scaling.dynamic && result.skip == SkipReason::not_finite &&
                              result.loss_scale > static_cast<float>(scaling.floor);
  if (scale_may_cure) return;
  throw Error(
      fmt::format("gave up at step {} after {} skipped steps in a row (--max-skips): {}, at "
                  "loss scale {:g}",
                  record.step, result.skips_in_a_row, record.skip_cause, result.loss_scale),
      Reach::all_ranks);
}

}  // namespace lockstep
