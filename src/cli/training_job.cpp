#include "cli/training_job.hpp"

#include <algorithm>

#include "cli/progress.hpp"
#include "cli/shared_options.hpp"
#include "cli/signals.hpp"
#include "cli/summary.hpp"
#include "comm/activity.hpp"
#include "core/host.hpp"
#include "runtime/optimizer_plan.hpp"
#include "train/state_export.hpp"
#include "train/step_costs.hpp"

namespace lockstep {
namespace {

void introduce(const Console& console, const Runtime& runtime, const TrainPlan& plan,
               const ShardedAdamW& optimizer) {
  constexpr Index kMostRows = 8;
  const TrainSettings& settings = plan.settings;
  console.line(fmt::format("model  {}: {} parameters in {}", settings.model,
                           with_commas(plan.source.parameter_count()), name_of(settings.dtype)));
  console.line(fmt::format("data   {} training and {} validation sequences of {} tokens",
                           with_commas(plan.training.count()),
                           with_commas(plan.validation ? plan.validation->count() : 0),
                           plan.training.seq_len()));
  console.line(fmt::format(
      "step   {} sequences, {} a micro-batch; reduce {}, ZeRO-{}, transport: {}",
      settings.global_batch, plan.micro_batch, spelling_of(settings.reduce, kReductions),
      spelling_of(settings.zero, kZeroStages), optimizer.diagnostics().transport));
  console.line("device " + runtime.device_choice());
  console.line("fast   " + describe_fast_paths(runtime, settings.dtype));
  if (runtime.on_gpu() && settings.dtype == DType::fp32)
    console.line("hint   a GPU trains many times as fast with --dtype bf16");

  const std::vector<RankInfo>& ranks = runtime.ranks();
  const auto row = [&](const auto&... cells) {
    console.line(fmt::format("{:>4}  {:<16.16}  {:<6}  {:>7}  {:>10}  {:>10}  {}", cells...));
  };
  console.line("");
  row("rank", "host", "device", "threads", "state", "memory", "kernels");
  for (Index rank = 0; rank < std::min(std::ssize(ranks), kMostRows); ++rank) {
    const RankInfo& info = ranks[rank];
    row(rank, info.host, info.device, info.threads,
        format_bytes(optimizer.diagnostics().state_bytes),
        format_bytes(plan.memory.device_bytes + (runtime.on_gpu() ? 0 : plan.memory.host_bytes)),
        info.kernels);
  }
  if (std::ssize(ranks) > kMostRows)
    console.line(fmt::format("and {} more", std::ssize(ranks) - kMostRows));
  console.line("");
}

StepConstants constants_of(const Runtime& runtime, const TrainPlan& plan,
                           const ShardedAdamW& optimizer) {
  const Traffic traffic = traffic_of(plan_layout(runtime, plan.parameters, plan.options),
                                     plan.options, optimizer.diagnostics().shares_weights);
  StepConstants constants{traffic.bytes(), std::nullopt};
  const std::optional<double> given = plan.settings.peak_tflops;
  if (const auto peak = given ? 1e12 * *given : peak_flops(runtime, plan.settings.dtype)) {
    const TokenFlops flops = flops_per_token(plan.source.config(), plan.training.seq_len());
    constants.ideal_seconds = (flops.matmuls + flops.attention) *
                              static_cast<double>(plan.tokens_per_step()) /
                              (*peak * runtime.world().size());
  }
  return constants;
}

}  // namespace

TrainingJob::TrainingJob(const World& ranks, const TrainPlan& plan, const Console& console,
                         Stopwatch clock)
    : runtime_(runtime_of(ranks)),
      world_(runtime_.world()),
      plan_(plan),
      settings_(plan.settings),
      console_(console),
      clock_(clock),
      record_(world_.run_and_sync_errors([&] { return RunRecord(runtime_, plan); })),
      trainer_(ranks, plan),
      checkpoints_(open_checkpoints(ranks)) {
  if (settings_.resume) resume();
  world_.run_and_sync_errors([&] {
    if (!world_.is_root()) return;
    // Again, now that no other job can come between.
    RunFolder::require_usable(settings_.out, settings_.resume);
    folder_.emplace(settings_.out, settings_.resume ? std::optional(first_step_) : std::nullopt);
  });
}

RunTotals TrainingJob::train() {
  introduce(console_, runtime_, plan_, trainer_.optimizer());
  if (first_step_ > 0) console_.line(fmt::format("resuming after step {}", first_step_));
  const StepConstants constants = constants_of(runtime_, plan_, trainer_.optimizer());
  Progress progress(console_, {first_step_, settings_.steps});
  const auto observe = [&](const StepRecord& record) {
    if (folder_) folder_->log(record, constants);
    progress.show(record);
  };
  return trainer_.run(observe,
                      {.save = [this](const RunTotals& totals) { save(totals); },
                       .wants_stop = [this] { return has_stop_signal() || is_out_of_time(); }});
}

std::string TrainingJob::conclude(const RunTotals& totals) {
  const std::string_view stopped_by = cause_of_stop(totals);
  const SlowWork slow("the export");
  std::string summary = world_.broadcast(world_.run_and_sync_errors([&] {
    const bool may_stand = folder_ && totals.steps == first_step_;
    return may_stand ? folder_->standing_summary(totals.steps, stopped_by.empty()) : std::string();
  }));
  if (summary.empty()) {
    export_model(world_, trainer_.optimizer(), plan_, RunFolder::model_folder(settings_.out));
    summary = summarize(runtime_, plan_, trainer_.optimizer(), totals, stopped_by);
    world_.run_and_sync_errors([&] {
      if (folder_) folder_->write_summary(summary);
    });
  }
  if (!stopped_by.empty()) {
    console_.line(fmt::format("stopped after step {} of {}, by {}; go on with --resume",
                              totals.steps, settings_.steps, stopped_by));
  }
  return summary;
}

Checkpoints TrainingJob::open_checkpoints(const World& ranks) {
  // First, so that bad weights leave nothing behind.
  if (!settings_.resume) trainer_.start_afresh();
  return for_option(
      "--out", [&] { return Checkpoints(ranks, RunFolder::checkpoint_folder(settings_.out)); });
}

void TrainingJob::resume() {
  const auto resumed =
      for_option("--resume", [&] { return checkpoints_.resume(trainer_.optimizer()); });
  if (!resumed) return trainer_.start_afresh();
  const RunRecord::Past past =
      world_.run_and_sync_errors([&] { return record_.take_up(*resumed, console_.notifier()); });
  trainer_.resume_from(past.totals);
  keep_ = settings_.keep.value_or(past.keep);
  first_step_ = resumed->step;
}

void TrainingJob::save(const RunTotals& totals) {
  const SlowWork slow("a checkpoint");
  world_.run_and_sync_errors([&] {
    if (folder_) folder_->sync_log();
  });
  // A run that is skipping may have diverged, and must not push out its last sound state.
  checkpoints_.set_keep(totals.final_skips > 0 ? 0 : keep_);
  try {
    checkpoints_.save(trainer_.optimizer(), totals.steps, record_.text(totals, keep_));
  } catch (const Error& error) {
    // Whatever the cause, it is no longer the input's fault.
    throw Error(fmt::format("no checkpoint of step {}: {}", totals.steps, error.what()),
                error.reach());
  }
}

bool TrainingJob::is_out_of_time() const {
  return settings_.time_limit && clock_.seconds() >= *settings_.time_limit;
}

std::string_view TrainingJob::cause_of_stop(const RunTotals& totals) const {
  if (totals.steps == settings_.steps) return {};
  if (totals.steps >= settings_.stop_after.value_or(settings_.steps)) return "--stop-after";
  return std::ranges::max(world_.all_gather(has_stop_signal() ? 1 : 0)) > 0 ? "SIGUSR1"
                                                                            : "--time-limit";
}

}  // namespace lockstep
