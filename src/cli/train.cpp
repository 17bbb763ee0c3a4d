#include <algorithm>
#include <cmath>

#include "cli/commands.hpp"
#include "cli/progress.hpp"
#include "cli/run_record.hpp"
#include "cli/shared_options.hpp"
#include "cli/training_job.hpp"

namespace lockstep {
namespace {

void add_train_options(CommandLine& options, TrainSettings& s) {
  options.section("Inputs and outputs");
  add_data_options(options, s.data, s.data_format);
  options.add("--val-data", s.val_data, "The same, to validate on");
  options.add("--val-fraction", s.val_fraction, "Or else this last part of --data; 0 for none");
  options.add("--model", s.model,
              "nano, mini, gpt2, a config.json, or a Hugging Face folder or name");
  options.add("--out", s.out, "A folder that holds no run yet, or one to --resume");
  options.make_required("--out");

  options.section("Batches");
  options.add_count("--steps", s.steps, "Batches to consume");
  options.add_count("--seq-len", s.seq_len,
                    "Tokens per sequence (default: the model's context, up to 2048)");
  options.add("--global-batch", s.global_batch, "Sequences per step, over all ranks");
  options.add("--micro-batch", s.micro_batch,
              "Sequences per micro-batch (default: what suits the device, and fits)");
  options.add_flag("--recompute", s.recompute, "Save memory by running each block forward twice");
  options.add_flag("--recompute-light", s.recompute_light,
                   "Save less, and nearly free: repeat only norms and the activation");
  options.add("--seed", s.seed, "Of fresh weights and of the order of the data");
  options.add_flag("--no-shuffle", s.no_shuffle, "Take the data in order");

  options.section("Optimizer");
  options.add("--optimizer", s.optimizer, kOptimizers,
              "muon is for the matrices in the blocks, and leaves the rest to AdamW");
  options.add("--lr", s.lr, "Peak learning rate");
  options.add("--min-lr", s.min_lr, "Where it decays to (default: a tenth of --lr)");
  options.add_count("--warmup", s.warmup, "Updates over which it rises");
  options.add("--schedule", s.schedule, kSchedules, "How it decays");
  options.add("--beta1", s.beta1, "Decay of the first moment");
  options.add("--beta2", s.beta2, "Decay of the second moment");
  options.add("--eps", s.eps, "Added to the root of the second moment");
  options.add("--weight-decay", s.weight_decay, "For tensors of two or more dimensions");
  options.add("--clip", s.clip, "Largest global L2 norm; 0 for none");
  options.add("--muon-lr", s.muon_lr, "Muon's peak learning rate (default: --lr)");
  options.add("--muon-momentum", s.muon_momentum, "Its momentum (default: 0.95)");

  add_precision_options(options, s.dtype, s.grad_dtype, s.moment_dtype);
  options.add("--loss-scale", s.loss_scale,
              "The first (default: 65536 and dynamic in fp16, else 1)");
  options.add_count("--max-skips", s.max_skips, "Fail after so many skipped steps in a row");

  add_zero_options(options, s);
  options.add_flag("--no-overlap", s.no_overlap, "Reduce only after backward");

  options.section("Checks");
  options.add_count("--check-every", s.check_every,
                    "Steps between reference checks; 0 for never (default: 500; on a GPU 10000)");
  options.add_flag("--check-all", s.check_all,
                   "Check every element of a large model, and not a rotating sample");
  options.add_count("--eval-every", s.eval_every,
                    "Steps between validations; 0 for at the end only");
  options.add_count("--eval-tokens", s.eval_tokens, "The most to validate on; 0 for all");
  options.add_count(
      "--compare-every", s.compare_every,
      "Steps between comparisons of the ranks' weights; 0 for before checkpoints only");

  options.add("--peak-tflops", s.peak_tflops,
              "Of a rank's device, for the utilisation in metrics.jsonl");

  options.section("Checkpoints");
  options.add_count("--checkpoint-every", s.checkpoint_every,
                    "Steps between them; 0 for only when stopping early");
  options.add("--keep", s.keep, "How many stay; 0 for all (default: 2, or as before a --resume)");
  options.add_flag("--resume", s.resume,
                   "Go on from the newest in --out, or start if there is none");
  options.add_count("--stop-after", s.stop_after,
                    "Checkpoint and stop after this step, as SIGUSR1 does");
  options.add("--time-limit", s.time_limit, "The same, after so many seconds");
  options.add_count("--max-shard-size", s.max_shard_size,
                    "Bytes of exported weights beyond which they go in several files");
}

/// Collective. The default micro-batch follows each rank's memory, and all take the smallest.
TrainPlan agree_on_plan(TrainSettings settings, const Runtime& runtime, const Notify& notify) {
  const HostGroup& world = runtime.world();
  const std::string last_record = world.broadcast(world.run_and_sync_errors([&] {
    if (!world.is_root()) return std::string();
    RunFolder::require_usable(settings.out, settings.resume);
    return settings.resume ? newest_record_in(settings.out) : std::string();
  }));
  const bool is_chosen = !settings.micro_batch;
  world.run_and_sync_errors([&] {
    require_same_optimizer(last_record, settings);
    if (is_chosen) settings.micro_batch = micro_batch_to_keep(last_record, settings, runtime);
  });
  TrainPlan plan = plan_on_all_ranks(settings, runtime, notify);

  const Index roomy = plan.roomy_micro_batch;
  const std::vector<Index> choices = world.all_gather(plan.micro_batch);
  if (std::ranges::min(choices) < std::ranges::max(choices)) {
    // Ranks that were given different ones keep them, and are refused for that later.
    if (is_chosen) settings.micro_batch = std::ranges::min(choices);
    plan = plan_on_all_ranks(settings, runtime, [](const std::string& /*told_already*/) {});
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
  TrainSettings settings;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  bool json = false;
  CommandLine options("train", "Train or fine-tune a GPT-2, a Llama or a Qwen2");
  options.add_flag("--json", json, "Print the summary, and nothing else, on stdout");
  add_train_options(options, settings);
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  Console& console = call.console;
  if (json) console.reserve_stdout();
  call.world.run_and_sync_errors([&] {
    require(!hardware.nondeterministic_attention || settings.reduce != Reduction::ordered,
            "--nondeterministic-attention would break the same bits that --reduce ordered is for");
  });
  const World ranks = call.start(hardware);
  const TrainPlan plan = agree_on_plan(settings, runtime_of(ranks), console.notifier());
  call.world.require_agreement(facts_of(plan));
  runtime_of(ranks).enable_fast_paths(settings.dtype);  // The run's record lists them.
  TrainingJob job(ranks, plan, console, clock);
  const RunTotals totals = job.train();
  const std::string summary = job.conclude(totals);

  const std::string model = RunFolder::model_folder(settings.out).string();
  if (totals.val_loss && !std::isfinite(*totals.val_loss)) {
    throw Error(
        fmt::format("the run diverged: the validation loss of {} is not finite; try a lower --lr",
                    model),
        Reach::all_ranks);
  }
  if (totals.final_skips > 0) {
    console.notice(
        fmt::format("the run ended with {} skipped step(s) in a row", totals.final_skips));
  }
  console.line(fmt::format("done in {}; steps skipped: {}; reference checks passed: {}; model: {}",
                           format_duration(totals.seconds), totals.skipped_steps,
                           totals.reference_checks, model));
  if (json) console.result(summary);
}

}  // namespace lockstep
