#include <algorithm>
#include <cmath>
#include <optional>

#include "cli/commands.hpp"
#include "cli/progress.hpp"
#include "cli/shared_options.hpp"
#include "cli/summary.hpp"
#include "core/host.hpp"
#include "train/run_folder.hpp"
#include "train/state_export.hpp"

namespace lockstep {
namespace {

void add_train_options(CommandLine& options, TrainSettings& s) {
  options.section("Inputs and outputs");
  options.add("--data", s.data, "Text, a token per byte: files, folders or globs");
  options.add("--val-data", s.val_data, "Text to validate on");
  options.add("--val-fraction", s.val_fraction, "Or else this last part of --data; 0 for none");
  options.add("--model", s.model, "nano, mini, gpt2, a config.json or a Hugging Face folder");
  options.add("--out", s.out, "A folder that holds no run yet");
  options.make_required("--data");
  options.make_required("--out");

  options.section("Batches");
  options.add("--steps", s.steps, "Batches to consume");
  options.add("--seq-len", s.seq_len, "Tokens per sequence (default: the model's context)");
  options.add("--global-batch", s.global_batch, "Sequences per step, over all ranks");
  options.add("--micro-batch", s.micro_batch,
              "Sequences per pass (default: what suits the device)");
  options.add("--seed", s.seed, "Of fresh weights and of the order of the data");
  options.add_flag("--no-shuffle", s.no_shuffle, "Take the data in order");

  options.section("Optimizer");
  options.add("--lr", s.lr, "Peak learning rate");
  options.add("--min-lr", s.min_lr, "Where it decays to (default: a tenth of --lr)");
  options.add("--warmup", s.warmup, "Updates over which it rises");
  options.add("--schedule", s.schedule, kSchedules, "How it decays");
  options.add("--beta1", s.beta1, "Decay of the first moment");
  options.add("--beta2", s.beta2, "Decay of the second moment");
  options.add("--eps", s.eps, "Added to the root of the second moment");
  options.add("--weight-decay", s.weight_decay, "For tensors of two or more dimensions");
  options.add("--clip", s.clip, "Largest global L2 norm; 0 for none");

  add_precision_options(options, s.dtype, s.grad_dtype);
  options.add("--loss-scale", s.loss_scale,
              "The first (default: 65536 and dynamic in fp16, else 1)");
  options.add("--max-skips", s.max_skips, "Fail after so many skipped steps in a row");

  add_sharding_options(options, s.reduce, s.zero, s.bucket_size);
  options.add_flag("--no-overlap", s.no_overlap, "Reduce only after backward");

  options.section("Checks");
  options.add("--check-every", s.check_every,
              "Steps between reference checks; 0 for never (default: 500; on a GPU 10000)");
  options.add("--eval-every", s.eval_every, "Steps between validations; 0 for at the end only");
}

void introduce(const Console& console, const Runtime& runtime, const TrainPlan& plan,
               const ShardedAdamW& optimizer) {
  constexpr Index kMostRows = 8;
  const TrainSettings& settings = plan.settings;
  console.line(fmt::format("model  {}: {} parameters in {}", settings.model,
                           with_commas(plan.parameter_count()), name_of(settings.dtype)));
  console.line(fmt::format("data   {} training and {} validation sequences of {} tokens",
                           with_commas(plan.training.count()),
                           with_commas(plan.validation ? plan.validation->count() : 0),
                           plan.training.seq_len()));
  console.line(fmt::format(
      "step   {} sequences, {} a pass; reduce {}, ZeRO-{}, transport: {}", settings.global_batch,
      plan.micro_batch, spelling_of(settings.reduce, kReductions),
      spelling_of(settings.zero, kZeroStages), optimizer.diagnostics().transport));
  console.line("device " + runtime.device_choice());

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

RunTotals train_and_log(Trainer& trainer, std::optional<RunFolder>& folder, const Console& console,
                        Index steps) {
  Progress progress(console, steps);
  return trainer.run([&](const StepRecord& record) {
    if (folder) folder->log(record);
    progress.show(record);
  });
}

}  // namespace

void run_train(const Invocation& call) {
  TrainSettings settings;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  bool json = false;
  CommandLine options("train", "Train or fine-tune a GPT-2");
  options.add_flag("--json", json, "Print the summary, and nothing else, on stdout");
  add_train_options(options, settings);
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const MpiWorld& world = call.world;
  Console& console = call.console;
  if (json) console.reserve_stdout();
  const World ranks = call.start(hardware);
  const Runtime& runtime = ranks.runtime();
  const TrainPlan plan = world.together([&] {
    if (world.is_root()) RunFolder::require_unused(settings.out);
    return plan_training(settings, runtime, console.notifier());
  });
  Trainer trainer(ranks, plan);

  // Only now, so that bad input of any kind leaves nothing behind.
  std::optional<RunFolder> folder;
  world.together([&] {
    if (world.is_root()) folder.emplace(settings.out);
  });
  introduce(console, runtime, plan, trainer.optimizer());
  const RunTotals totals = train_and_log(trainer, folder, console, settings.steps);

  const std::filesystem::path model = RunFolder::model_folder(settings.out);
  export_model(world, trainer.optimizer(), plan, model);
  const std::string summary = summarize(runtime, plan, trainer.optimizer(), totals);
  world.together([&] {
    if (folder) folder->write_summary(summary);
  });

  if (totals.val_loss && !std::isfinite(*totals.val_loss)) {
    throw Error(
        fmt::format("the run diverged: the validation loss of {} is not finite; try a lower --lr",
                    model.string()),
        Reach::all_ranks);
  }
  if (totals.final_skips > 0) {
    console.notice(
        fmt::format("the run ended with {} skipped step(s) in a row", totals.final_skips));
  }
  console.line(fmt::format("done in {}; steps skipped: {}; reference checks passed: {}; model: {}",
                           format_duration(totals.seconds), totals.skipped_steps,
                           trainer.optimizer().diagnostics().reference_checks, model.string()));
  if (json) console.result(summary);
}

}  // namespace lockstep
