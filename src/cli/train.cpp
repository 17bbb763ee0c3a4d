#include <algorithm>

#include "cli/commands.hpp"
#include "cli/run_record.hpp"
#include "cli/train_command.hpp"
#include "cli/training_job.hpp"

namespace lockstep {
namespace {

/// Collective. The default micro-batch follows each rank's memory, and all take the smallest.
TrainPlan agree_on_plan(TrainSettings settings, const std::string& last_record,
                        const Runtime& runtime, const Notify& notify) {
  const HostGroup& world = runtime.world();
  const bool is_chosen = !settings.micro_batch;
  world.run_and_sync_errors([&] {
    require_same_optimizer(last_record, settings);
    settings.budget.spent = progression_in(last_record);
    if (is_chosen) settings.micro_batch = micro_batch_to_keep(last_record, settings, runtime);
  });
  TrainPlan plan = plan_training(settings, runtime, notify);

  const Index roomy = plan.roomy_micro_batch;
  const std::vector<Index> choices = world.all_gather(plan.micro_batch);
  if (std::ranges::min(choices) < std::ranges::max(choices)) {
    // Ranks that were given different ones keep them, and are refused for that later.
    if (is_chosen) settings.micro_batch = std::ranges::min(choices);
    plan = plan_training(settings, runtime, [](const std::string& /*told_already*/) {});
  }
  if (plan.micro_batch < roomy) {
    notify(fmt::format("--micro-batch is {}, since {} would not fit in memory", plan.micro_batch,
                       roomy));
  }
  return plan;
}

}  // namespace

void run_train(const Invocation& call) {
  const Stopwatch clock;
  const std::optional<TrainCommand> command = parse_train_command(call);
  if (!command) return;
  const TrainSettings& settings = command->settings;

  Console& console = call.console;
  if (command->json) console.reserve_stdout();
  console.tell_launcher("log", RunFolder::metrics_file(settings.out).string());
  const World ranks = call.start(command->hardware);
  const TrainPlan plan =
      agree_on_plan(settings, command->last_record, runtime_of(ranks), console.notifier());
  call.world.require_agreement(facts_of(plan));
  runtime_of(ranks).enable_fast_paths(settings.dtype);  // The run's record lists them.
  TrainingJob job(ranks, plan, command->lasting, console, clock);
  const std::string summary = job.run();
  if (command->json) console.result(summary);
}

}  // namespace lockstep
