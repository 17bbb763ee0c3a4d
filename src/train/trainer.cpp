#include "train/trainer.hpp"

#include <utility>

#include "core/stopwatch.hpp"

namespace lockstep {

Trainer::Trainer(const World& world, const TrainPlan& plan)
    : runtime_(world.runtime()),
      plan_(plan),
      timers_{runtime_.device().create_timer(), runtime_.device().create_timer()},
      optimizer_(world, plan.parameters, plan.options),
      weights_(optimizer_, std::ssize(plan.parameters)),
      runner_(runtime_, plan.source.model(), weights_, plan.settings.dtype,
              plan.micro_batch * plan.training.seq_len()) {
  runtime_.enable_fast_paths(plan.settings.dtype);
  const Random random = Random(plan.settings.seed).fork("weights");
  for (ParamId id = 0; id < std::ssize(plan.parameters); ++id) {
    const std::vector<float> values = runtime_.world().together([&] {
      return world.rank() == 0 ? plan.source.values_of(id, random) : std::vector<float>();
    });
    optimizer_.write(Quantity::master, id, values);
  }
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
        totals_.val_loss = tally.loss / tally.count;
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
  const MpiWorld& world = runtime_.world();
  const Index batch = plan_.settings.global_batch;
  const Range windows{(step - 1) * batch, step * batch};
  const Index micro_batches = plan_.options.tallies;
  for (Index index = world.rank(); index < micro_batches; index += world.size()) {
    weights_.begin_micro_batch(index + world.size() >= micro_batches);
    runner_.train(plan_.training, piece_of(windows, plan_.micro_batch, index),
                  {.tally = optimizer_.tally(index),
                   .loss_scale = static_cast<const float*>(optimizer_.loss_scale().data),
                   .token_weight = static_cast<float>(1 / plan_.options.nominal_count)});
  }
  const StepReport report = weights_.step();
  timer.stop(runtime_.stream());
  return {step, report, &timer};
}

bool Trainer::is_validation_due(Index step) const {
  const Index period = plan_.settings.eval_every;
  return step == plan_.settings.steps || (period > 0 && step % period == 0);
}

void Trainer::conclude(const Launched& launched, std::optional<double> val_loss,
                       const Observer& observe) {
  const StepReport& report = launched.report;
  std::string skip_cause;
  if (report.skipped()) {
    ++totals_.skipped_steps;
    skip_cause = describe(report.skip_reason());
    if (!report.bad_tensor().empty()) skip_cause += " in " + report.bad_tensor();
  }
  totals_.final_skips = static_cast<Index>(report.skips_in_a_row());
  const StepRecord record{launched.step, report, launched.timer->seconds(), val_loss, skip_cause};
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
