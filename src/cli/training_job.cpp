#include "cli/training_job.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/step_names.hpp"
#include "cli/introduction.hpp"
#include "cli/progress.hpp"
#include "cli/signals.hpp"
#include "comm/activity.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"
#include "runtime/optimizer_plan.hpp"
#include "train/audit.hpp"
#include "train/inputs.hpp"
#include "train/state_export.hpp"
#include "train/step_costs.hpp"

namespace lockstep {
namespace {

StepConstants constants_of(const Runtime& runtime, const TrainPlan& plan,
                           const ShardedAdamW& optimizer) {
  const Traffic traffic = traffic_of(plan_layout(runtime, plan.parameters, plan.options),
                                     plan.options, optimizer.diagnostics().shares_weights);
  StepConstants constants{traffic.bytes(), std::nullopt, plan.settings.noise_scale};
  const std::optional<double> given = plan.settings.peak_tflops;
  if (const auto peak = given ? 1e12 * *given : peak_flops(runtime, plan.settings.dtype)) {
    const TokenFlops flops = flops_per_token(plan.source.config(), plan.seq_len());
    constants.ideal_seconds = flops.total() * static_cast<double>(plan.tokens_per_step()) /
                              (*peak * runtime.world().size());
  }
  return constants;
}

std::string find_change(const RunData& data) {
  for (const auto& corpus : data.corpora) {
    for (const TokenFile& file : corpus->files()) {
      if (std::string change = file.find_change(); !change.empty()) return change;
    }
  }
  return {};
}

}  // namespace

TrainingJob::TrainingJob(const World& ranks, const TrainPlan& plan, const GivenOptions& options,
                         const Console& console, Stopwatch clock)
    : runtime_(runtime_of(ranks)),
      world_(runtime_.world()),
      plan_(plan),
      settings_(plan.settings),
      console_(console),
      clock_(clock),
      record_(world_.run_and_sync_errors([&] { return RunRecord(runtime_, plan, options); })),
      trainer_(ranks, plan),
      checkpoints_(open_checkpoints(ranks)) {
  if (settings_.resume) resume();
  retention_.keep = settings_.keep.value_or(retention_.keep);
  retention_.keep_every = settings_.keep_every.value_or(retention_.keep_every);
  checkpoints_.set_keep_every(retention_.keep_every);
  world_.run_and_sync_errors([&] {
    if (!world_.is_root()) return;
    // Again, now that no other job can come between.
    RunFolder::require_usable(settings_.out, settings_.resume);
    folder_.emplace(plan_, start_, to_text(settings_of(plan_), 2));
  });
}

Checkpoints TrainingJob::open_checkpoints(const World& ranks) {
  // First, so that bad weights leave nothing behind.
  trainer_.prepare_to_load();
  if (!settings_.resume) start();
  return for_option(
      "--out", [&] { return Checkpoints(ranks, RunFolder::checkpoint_folder(settings_.out)); });
}

void TrainingJob::start() {
  if (settings_.resume_from.empty()) return trainer_.start_afresh();
  const std::filesystem::path source = std::filesystem::absolute(settings_.resume_from);
  Resumed resumed{for_option("--resume-from",
                             [&] { return trainer_.optimizer().load(settings_.resume_from); })};
  resumed.step = world_.run_and_sync_errors([&] {
    return count_in(Json::parse(resumed.extra, nullptr, false), "step",
                    "--resume-from: " + settings_.resume_from);
  });
  take_up(resumed);
  if (!retention_.sound_checkpoint.empty())
    retention_.sound_checkpoint = (source / ".." / retention_.sound_checkpoint).lexically_normal();
}

void TrainingJob::resume() {
  const auto resumed =
      for_option("--resume", [&] { return checkpoints_.resume(trainer_.optimizer()); });
  if (!resumed) return start();
  take_up(*resumed);
  saved_step_ = resumed->step;
}

void TrainingJob::take_up(const Resumed& resumed) {
  const RunRecord::Past past = world_.run_and_sync_errors([&] {
    return record_.take_up(resumed, trainer_.optimizer().step_count(), console_.notifier());
  });
  trainer_.resume_from(past.totals);
  start_ = past.totals;
  retention_ = past.retention;
}

std::string TrainingJob::run() {
  try {
    const RunTotals totals = train();
    // With --resume-from and no step to take, --out has nothing yet for --resume to go on from.
    if (totals.steps == start_.steps && totals.steps != saved_step_) save(totals);
    return conclude(totals);
  } catch (const Error& error) {
    // A write that the folder's loss cuts short names only the symptom, and would be restarted.
    if (folder_ && !folder_->held().is_in_place()) {
      console_.tell_launcher("final");
      folder_->held().require_in_place(error.reach());
    }
    throw;
  }
}

RunTotals TrainingJob::train() {
  introduce(console_, runtime_, plan_, trainer_.optimizer());
  if (start_.steps > 0) console_.line(fmt::format("resuming after step {}", start_.steps));
  const StepConstants constants = constants_of(runtime_, plan_, trainer_.optimizer());
  Progress progress(console_, {start_.steps, plan_.steps()}, settings_.log_every);
  const auto observe = [&](const StepRecord& record) {
    if (folder_) folder_->log(metrics_of(record, constants), &record.report);
    progress.show(record);
  };
  const CheckpointHooks hooks{.save = [this](const RunTotals& totals) { save(totals); },
                              .wants_stop = [this] { return wants_stop(); },
                              .is_interrupted = [] { return stop_signal() != StopSignal::none; }};
  if (const auto first =
          settings_.eval_on_start && start_.steps == 0 ? trainer_.validate(hooks) : std::nullopt) {
    if (folder_) folder_->log(metrics_at_start(*first), nullptr);
    progress.show(0, *first);
  }
  try {
    return trainer_.run(observe, hooks);
  } catch (const AuditError& error) {
    for (const int rank : error.odd_ranks())
      console_.tell_launcher("suspect", runtime_.ranks()[rank].host);
    throw;
  } catch (const TooManySkips& error) {
    throw Error(error.what() + way_back(), Reach::all_ranks);
  }
}

/// For the last two causes, the save that follows fails on all ranks, and says why.
bool TrainingJob::wants_stop() const {
  return stop_signal() != StopSignal::none ||
         (settings_.time_limit && clock_.seconds() >= *settings_.time_limit) ||
         checkpoints_.has_failed() || (folder_ && !folder_->held().is_in_place());
}

void TrainingJob::require_folder_in_place() const {
  world_.run_and_sync_errors([&] {
    if (folder_) folder_->held().require_in_place();
  });
}

/// A mere `touch` cannot be told from a change, so the steps so far are kept.
void TrainingJob::require_data_unchanged(const RunTotals& totals) {
  const std::string change = find_change(plan_.data);
  if (std::ranges::max(world_.all_gather(change.empty() ? 0 : 1)) == 0) return;
  console_.tell_launcher("final");
  if (saved_step_ != totals.steps) write_checkpoint(totals, /*is_sound=*/false, /*waits=*/true);
  world_.run_and_sync_errors([&] {
    require<Error>(change.empty(),
                   "{}. Step {} is saved; if the file holds what it did, as after a touch, go on "
                   "with --resume{}",
                   change, totals.steps, retention_.sound_checkpoint.empty() ? "" : way_back());
  });
}

/// No model that is worth keeping does so much worse than guessing.
bool TrainingJob::is_sane(double loss) const {
  return loss <= 10 * std::log(static_cast<double>(plan_.source.config().vocabulary) + 1);
}

void TrainingJob::save(const RunTotals& totals) {
  const SlowWork slow("a checkpoint");
  require_folder_in_place();
  require_data_unchanged(totals);
  write_checkpoint(totals, is_sane(trainer_.sample_loss()) && totals.final_skips == 0,
                   trainer_.is_over() || settings_.no_background_save);
}

void TrainingJob::write_checkpoint(const RunTotals& totals, bool is_sound, bool waits) {
  checkpoints_.wait();
  world_.run_and_sync_errors([&] {
    if (folder_) folder_->sync_log();
  });
  // A run that may have diverged must not push out its last sound state.
  checkpoints_.set_keep(is_sound ? retention_.keep : 0);
  if (is_sound) retention_.sound_checkpoint = checkpoint::name_for(totals.steps);
  const std::string record = record_.text(totals, retention_);
  try {
    if (waits) {
      checkpoints_.save(trainer_.optimizer(), totals.steps, record);
    } else {
      checkpoints_.save_in_background(trainer_.optimizer(), totals.steps, record);
    }
  } catch (const Error& error) {
    // Whatever the cause, it is no longer the input's fault.
    throw Error(fmt::format("no checkpoint of step {}: {}", totals.steps, error.what()),
                error.reach());
  }
  saved_step_ = totals.steps;
}

Ending TrainingJob::ending_of(const RunTotals& totals) const {
  const StopSignal signal = std::ranges::max(world_.all_gather(stop_signal()));
  const bool is_finished =
      totals.steps == plan_.steps() && (totals.validation || plan_.data.validation.empty());
  if (signal > StopSignal::sigusr1 && saved_step_ == totals.steps)
    return {.stopped_by = name_of(signal), .is_urgent = true};
  if (is_finished) return {};
  if (totals.steps < plan_.steps() && totals.steps >= settings_.stop_after.value_or(plan_.steps()))
    return {.stopped_by = "--stop-after"};
  return {.stopped_by = signal != StopSignal::none ? name_of(signal) : "--time-limit"};
}

std::string TrainingJob::find_divergence(const RunTotals& totals, bool is_finished) {
  if (is_finished && trainer_.optimizer().step_count() == 0) return "every step was skipped";
  const double loss = totals.validation ? totals.validation->loss : trainer_.sample_loss();
  const char* kind = totals.validation ? "validation loss" : "loss";
  if (!std::isfinite(loss)) return fmt::format("the run diverged: its {} is not finite", kind);
  const bool has_export =
      world_
          .all_gather(world_.is_root() && is_there(RunFolder::model_folder(settings_.out)) ? 1 : 0)
          .front() > 0;
  return has_export && !is_sane(loss)
             ? fmt::format("the run diverged: its {} is {:.3g}", kind, loss)
             : "";
}

std::string TrainingJob::way_back() const {
  if (retention_.sound_checkpoint.empty()) return "; try a lower --lr";
  const std::string path =
      RunFolder::checkpoint_folder(settings_.out) / retention_.sound_checkpoint;
  return fmt::format(
      ". To go on from the last sound checkpoint, with the options that it had: lockstep train "
      "--resume-from {} --out NEW",
      for_shell(path));
}

std::string TrainingJob::conclude(const RunTotals& totals) {
  const SlowWork slow("the export");
  require_folder_in_place();
  require_data_unchanged(totals);
  Ending ending = ending_of(totals);
  std::string summary = world_.broadcast(world_.run_and_sync_errors([&] {
    const bool may_stand = folder_ && totals.steps == start_.steps;
    return may_stand ? folder_->standing_summary(totals, ending.stopped_by.empty()) : std::string();
  }));
  const std::string model = RunFolder::model_folder(settings_.out);
  if (summary.empty()) {
    const std::string divergence =
        ending.is_urgent ? "" : find_divergence(totals, ending.stopped_by.empty());
    ending.is_exported = !ending.is_urgent && divergence.empty();
    if (ending.is_exported) export_model(world_, trainer_.optimizer(), plan_);
    summary = summarize(runtime_, plan_, trainer_.optimizer(), totals, ending);
    require_folder_in_place();
    world_.run_and_sync_errors([&] {
      if (folder_) folder_->write_summary(summary);
    });
    if (!divergence.empty())
      throw Error(fmt::format("{}, so {} is left as it was{}", divergence, model, way_back()),
                  Reach::all_ranks);
  }
  if (!ending.stopped_by.empty())
    console_.line(fmt::format("stopped after step {} of {}, by {}; go on with --resume",
                              totals.steps, plan_.steps(), ending.stopped_by));
  if (totals.final_skips > 0)
    console_.notice(
        fmt::format("the run ended with {} skipped step(s) in a row", totals.final_skips));
  console_.line(fmt::format("done in {}; steps skipped: {}; reference checks passed: {}; model: {}",
                            format_duration(totals.seconds), totals.skipped_steps,
                            totals.reference_checks, ending.is_urgent ? "not exported" : model));
  return summary;
}

}  // namespace lockstep
