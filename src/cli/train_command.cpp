#include "cli/train_command.hpp"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "cli/counts.hpp"
#include "cli/run_record.hpp"
#include "cli/shared_options.hpp"
#include "cli/tuning_options.hpp"
#include "io/input_file.hpp"
#include "model/families/registry.hpp"
#include "train/run_folder.hpp"

namespace lockstep {
namespace {

/// Options that have a syntax of their own, as they were typed.
struct Typed {
  std::string warmup = "100";
  std::string decay_steps;
  std::string skip_steps;
};

void add_train_options(CommandLine& options, TrainSettings& s, Typed& typed) {
  options.section("Inputs and outputs");
  add_data_options(options, s);
  options.add("--data-weights", s.data_weights,
              "One for each argument of --data, which is then a source with that share");
  options.add("--val-data", s.val_data, "The same, to validate on");
  options.add("--val-fraction", s.val_fraction, "Or else this last part of --data; 0 for none");
  options.add_path("--model", s.model,
                   "A preset such as nano, mini or gpt2, a config.json, a Hugging Face folder or "
                   "name, an adapter or a checkpoint");
  add_size_options(options, s.size);
  add_base_option(options, s.base);
  options.add_path("--tokenizer", s.tokenizer, "Goes into the export of a model that has none");
  options.add_path("--out", s.out, "A folder that holds no run yet, or one to --resume");
  options.make_required("--out");

  options.section("Batches");
  options.add_count("--steps", s.budget.steps, "Batches to consume (default: 2000)");
  options.add_count("--tokens", s.budget.tokens, "Or as many steps as cover so many tokens");
  options.add("--epochs", s.budget.epochs, "Or as many as cover the data so many times");
  options.add_count("--seq-len", s.seq_len,
                    "Tokens per sequence (default: the model's context, up to 2048)");
  options.add("--global-batch", s.global_batch, "Sequences per step, over all ranks");
  options.add("--micro-batch", s.micro_batch,
              "Sequences per micro-batch (default: what suits the device, and fits)");
  options.add_flag("--recompute", s.recompute, "Save memory by running each block forward twice");
  options.add_flag("--recompute-light", s.recompute_light,
                   "Save less, and nearly free: repeat only norms and the activation");
  options.add("--seed", s.seed, "Of fresh weights, the order of the data, and dropout");
  options.add_flag("--no-shuffle", s.no_shuffle, "Take the data in order");

  options.section("Optimizer");
  options.add("--optimizer", s.optimizer, kOptimizers,
              "muon is for the matrices in the blocks, and leaves the rest to AdamW");
  options.add("--lr", s.lr, "Peak learning rate");
  options.add("--min-lr", s.min_lr, "Where it decays to (default: a tenth of --lr)");
  options.add("--warmup", typed.warmup, "Updates over which it rises, or a share such as 5%");
  options.add("--schedule", s.schedule, kSchedules, "How it decays");
  options.add("--decay-steps", typed.decay_steps,
              "Of wsd, or a share (default: a fifth of those after the warm-up)");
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
  options.add("--skip-spikes", s.skip_spikes,
              "Skip a step whose norm is so many standard deviations high; 6 is usual, 0 for none");
  options.add("--skip-steps", typed.skip_steps,
              "Consume the batches of steps such as 5-7,9, and apply nothing");

  add_zero_options(options, s);
  options.add_flag("--no-overlap", s.no_overlap, "Reduce only after backward");

  options.section("Checks");
  options.add_count("--check-every", s.check_every,
                    "Steps between reference checks; 0 for never (default: 500; on a GPU 10000)");
  options.add_flag("--check-all", s.check_all,
                   "Check every element of a large model, and not a rotating sample");
  options.add_count(
      "--audit-every", s.audit_every,
      "Steps between audits for a rank that computes wrongly; 0 for never (default: 500)");
  options.add_count("--eval-every", s.eval_every,
                    "Steps between validations; 0 for at the end only");
  options.add_flag("--eval-on-start", s.eval_on_start, "Validate before the first step too");
  options.add_count("--eval-tokens", s.eval_tokens, "The most to validate on; 0 for all");
  options.add_count(
      "--compare-every", s.compare_every,
      "Steps between comparisons of the ranks' weights; 0 for before checkpoints only");

  options.section("Metrics");
  options.add_flag("--tensorboard", s.tensorboard, "Write event files to tensorboard/ in --out");
  options.add_flag("--noise-scale", s.noise_scale,
                   "Measure the gradient noise scale: how large a batch pays");
  options.add_count("--log-every", s.log_every,
                    "Steps between lines of progress (default: 5 seconds)");
  options.add("--peak-tflops", s.peak_tflops,
              "Of a rank's device, for the utilisation in metrics.jsonl");

  options.section("Checkpoints");
  options.add_count("--checkpoint-every", s.checkpoint_every,
                    "Steps between them; 0 for only when stopping early");
  options.add("--keep", s.keep, "How many stay; 0 for all (default: 2, or as before a --resume)");
  options.add_count("--keep-every", s.keep_every,
                    "Those at multiples of this step are never removed");
  options.add_flag("--no-background-save", s.no_background_save,
                   "Let training wait for each, which saves the memory of a snapshot");
  options.add_flag("--resume", s.resume,
                   "Go on from the newest in --out, if any; without --data, with its options");
  options.add_path("--resume-from", s.resume_from,
                   "Start a new run in --out from this checkpoint of another");
  options.add_count("--stop-after", s.stop_after,
                    "Checkpoint and stop after this step, as SIGUSR1 does");
  options.add("--time-limit", s.time_limit, "The same, after so many seconds");
  options.add_count("--max-shard-size", s.max_shard_size,
                    "Bytes of exported weights beyond which they go in several files");
}

StepSet parse_steps(const std::string& list) {
  const std::string option = "--skip-steps";
  StepSet steps;
  std::istringstream parts(list);
  for (std::string part; std::getline(parts >> std::ws, part, ',');) {
    const std::size_t dash = part.find('-', 1);
    const Index first = parse_count(option, part.substr(0, dash));
    const Index last =
        dash == std::string::npos ? first : parse_count(option, part.substr(dash + 1));
    require(1 <= first && first <= last && last < Index{1} << 62,
            "{} takes steps from 1, as in 5-7,9, not '{}'", option, part);
    steps.add({first, last + 1});
  }
  return steps;
}

StepSpan parse_span(const std::string& option, const std::string& text) {
  if (!text.ends_with('%')) return {parse_count(option, text)};
  const double percent = parse_real(option, text.substr(0, text.size() - 1));
  require(percent >= 0 && percent <= 100, "{} must be from 0% to 100%, not {}", option, text);
  return {.share = percent / 100};
}

/// Collective.
std::optional<TrainCommand> parse_once(const Invocation& call) {
  return call.world.run_and_sync_errors(
      [&] { return parse_train_options({call.console, call.arguments}); });
}

void keep_lasting(GivenOptions& options) {
  for (const char* name :
       {"--out", "--resume", "--resume-from", "--stop-after", "--time-limit", "--json", "--device",
        "--threads", "--transport", "--timeout", "--share-gpu", "--peak-tflops"})
    options.erase(name);
  for (auto& [name, values] : options) {
    for (std::string& value : values) {
      const bool names_model = name == "--model" || name == "--base" || name == "--tokenizer";
      const bool is_path = name == "--data" || name == "--val-data" ||
                           (names_model && !preset_named(value) && is_there(value));
      if (is_path && !value.empty()) value = std::filesystem::absolute(value).string();
    }
  }
}

std::vector<std::string> arguments_for(const GivenOptions& options) {
  std::vector<std::string> arguments;
  for (const auto& [name, values] : options) {
    for (const std::string& value : values) {
      if (value.empty()) {
        arguments.insert(arguments.end(), {name, ""});  // "NAME=" would take the next as its value.
      } else {
        arguments.push_back(fmt::format("{}={}", name, value));
      }
    }
  }
  return arguments;
}

/// On rank 0.
std::string find_last_record(const TrainSettings& settings) {
  RunFolder::require_usable(settings.out, settings.resume);
  std::string newest = settings.resume ? newest_record_in(settings.out) : std::string();
  if (settings.resume_from.empty()) return newest;
  std::error_code absent;
  require(!equivalent(RunFolder::checkpoint_folder(settings.out),
                      std::filesystem::path(settings.resume_from) / "..", absent),
          "--resume-from starts a new run, and so needs another --out than {}", settings.out);
  return newest.empty()
             ? for_option("--resume-from", [&] { return record_of(settings.resume_from); })
             : newest;
}

}  // namespace

std::optional<TrainCommand> parse_train_options(const LoneInvocation& call) {
  TrainCommand command;
  Typed typed;
  CommandLine options("train", "Train or fine-tune a language model");
  options.add_flag("--json", command.json, "Print the summary, and nothing else, on stdout");
  add_train_options(options, command.settings, typed);
  TuningOptions tuning;
  tuning.add_to(options);
  add_runtime_options(options, command.hardware);
  if (!call.parse(options)) return std::nullopt;

  TrainSettings& settings = command.settings;
  settings.budget.warmup = parse_span("--warmup", typed.warmup);
  if (!typed.decay_steps.empty())
    settings.budget.decay = parse_span("--decay-steps", typed.decay_steps);
  settings.skip_steps = parse_steps(typed.skip_steps);
  settings.tuning = tuning.parsed();
  require(!command.hardware.nondeterministic_attention || settings.reduce != Reduction::ordered,
          "--nondeterministic-attention would break the same bits that --reduce ordered is for");
  command.lasting = options.given();
  return command;
}

std::optional<TrainCommand> parse_train_command(const Invocation& call) {
  std::optional<TrainCommand> command = parse_once(call);
  if (!command) return command;
  const HostGroup& world = call.world;
  const std::string record = world.broadcast(world.run_and_sync_errors(
      [&] { return world.is_root() ? find_last_record(command->settings) : std::string(); }));
  world.require_agreement({command->settings.data.empty() ? "no --data" : "--data"});
  if (command->settings.data.empty()) {
    GivenOptions options = std::move(command->lasting);
    GivenOptions saved = world.run_and_sync_errors([&] { return options_in(record); });
    if (options.contains("--val-fraction")) saved.erase("--val-data");  // It would prevail.
    constexpr std::array kBudgets{"--steps", "--tokens", "--epochs"};
    if (std::ranges::any_of(kBudgets, [&](const char* name) { return options.contains(name); })) {
      for (const char* name : kBudgets) saved.erase(name);
    }
    options.merge(saved);
    const std::vector<std::string> arguments = arguments_for(options);
    command = parse_once({world, call.console, arguments});
  }
  if (!command) return command;
  keep_lasting(command->lasting);
  command->last_record = record;
  return command;
}

}  // namespace lockstep
