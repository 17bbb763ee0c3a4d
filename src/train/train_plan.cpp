#include "train/train_plan.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "comm/activity.hpp"
#include "optim/layout/lay_out.hpp"
#include "optim/option_checks.hpp"
#include "runtime/optimizer_plan.hpp"
#include "train/inputs.hpp"
#include "train/micro_batch.hpp"
#include "train/optimized_weights.hpp"

namespace lockstep {
namespace {

void require_count(std::string_view option, Index value, Index least, Index most) {
  require(value >= least, "{} must be at least {}, not {}", option, least, value);
  require(value <= most, "{} must be at most {}, not {}", option, most, value);
}

void check_counts(const TrainSettings& settings) {
  constexpr Index kMostSteps = Budget::kMostSteps;
  constexpr Index kLargestBatch = Index{1} << 24;
  require_count("--log-every", settings.log_every.value_or(1), 1, kMostSteps);
  require_count("--global-batch", settings.global_batch, 1, kLargestBatch);
  require_count("--micro-batch", settings.micro_batch.value_or(1), 1, kLargestBatch);
  require_count("--eval-every", settings.eval_every, 0, kMostSteps);
  require_count("--eval-tokens", settings.eval_tokens, 0, std::numeric_limits<Index>::max());
  require_count("--max-skips", settings.max_skips, 1, kMostSteps);
  require_count("--checkpoint-every", settings.checkpoint_every, 0, kMostSteps);
  require_count("--shard-ranks", settings.shard_ranks, 0, std::numeric_limits<int>::max());
  require_count("--max-shard-size", settings.max_shard_size, 1, std::numeric_limits<Index>::max());
  require_count("--keep", settings.keep.value_or(0), 0, kMostSteps);
  require_count("--keep-every", settings.keep_every.value_or(0), 0, kMostSteps);
  require_count("--audit-every", settings.audit_every.value_or(0), 0, kMostSteps);
  require_count("--stop-after", settings.stop_after.value_or(1), 1, kMostSteps);
  require(settings.time_limit.value_or(1) > 0, "--time-limit must be positive, not {}",
          settings.time_limit.value_or(1));
  require(settings.peak_tflops.value_or(1) > 0, "--peak-tflops must be positive, not {}",
          settings.peak_tflops.value_or(1));
  require(settings.val_fraction >= 0 && settings.val_fraction < 1,
          "--val-fraction must be at least 0 and below 1, not {}", settings.val_fraction);
  require(!settings.eval_on_start || settings.val_fraction > 0 || !settings.val_data.empty(),
          "--eval-on-start needs --val-data or a --val-fraction");
  require(!settings.budget.decay || settings.schedule == ScheduleKind::wsd,
          "--decay-steps is for --schedule wsd");
}

LossScaling loss_scaling_of(const TrainSettings& settings) {
  LossScaling scaling;
  scaling.dynamic = settings.dtype == DType::fp16 || settings.grad_dtype == DType::fp16;
  scaling.initial = settings.loss_scale;
  scaling.floor = std::min(scaling.floor, first_scale(scaling));
  scaling.ceiling = std::max(scaling.ceiling, first_scale(scaling));
  return scaling;
}

Schedule schedule_of(const TrainSettings& settings, Index seq_len, Index sequences_per_epoch) {
  const Budget& budget = settings.budget;
  const Index steps = budget.steps_for(settings.global_batch, seq_len, sequences_per_epoch);
  const double min_lr = min_lr_of(settings);
  const bool falls = settings.schedule != ScheduleKind::constant;
  validate(AdamW{.lr = settings.lr, .beta1 = 0, .weight_decay = 0});
  require(min_lr >= 0 && std::isfinite(min_lr), "--min-lr must be finite and not negative, not {}",
          min_lr);
  require(!falls || min_lr <= settings.lr, "--min-lr {} exceeds --lr {}", min_lr, settings.lr);
  // The library takes 0 for its default, and a decay of one step lowers no update's rate either.
  Index decay = budget.decay ? budget.decay->of(steps) : 0;
  if (budget.decay && decay == 0 && steps > budget.warmup.of(steps)) decay = 1;
  return {.kind = settings.schedule,
          .warmup = budget.warmup.of(steps),
          .steps = steps,
          .floor = falls && min_lr > 0 ? min_lr / settings.lr : 0,
          .decay_steps = decay};
}

constexpr const char* kMuonGroup = "muon";

std::optional<Group> muon_group_of(const TrainSettings& settings) {
  if (settings.optimizer != Rule::muon) {
    require(!settings.muon_lr && !settings.muon_momentum,
            "--muon-lr and --muon-momentum need --optimizer muon");
    return std::nullopt;
  }
  const double lr = settings.muon_lr.value_or(settings.lr);
  const double momentum = settings.muon_momentum.value_or(GroupSettings().momentum);
  require(lr >= 0 && std::isfinite(lr), "--muon-lr must be finite and not negative, not {}", lr);
  require(momentum >= 0 && momentum < 1, "--muon-momentum must be at least 0 and below 1, not {}",
          momentum);
  return Group{.name = kMuonGroup, .lr = lr, .rule = Rule::muon, .momentum = momentum};
}

std::vector<Parameter> parameters_of(const TrainSettings& settings,
                                     const std::vector<ParamSpec>& specs) {
  std::vector<Parameter> parameters = flat_parameters(specs, settings.dtype, settings.grad_dtype);
  for (std::size_t id = 0; id < specs.size(); ++id) {
    if (settings.optimizer == Rule::muon && specs[id].is_hidden_matrix && !specs[id].frozen)
      parameters[id].group = kMuonGroup;
  }
  return parameters;
}

Options options_of(const TrainSettings& settings, Index seq_len, Index micro_batch, int ranks,
                   const WorkSizes& sizes) {
  const Index micro_batches = ceil_div(settings.global_batch, micro_batch);
  Options options{.adamw = {.lr = settings.lr,
                            .beta1 = settings.beta1,
                            .beta2 = settings.beta2,
                            .eps = settings.eps,
                            .weight_decay = settings.weight_decay},
                  .max_norm = settings.clip,
                  .schedule = schedule_of(settings, seq_len, 1),
                  .loss_scaling = loss_scaling_of(settings),
                  .nominal_count = static_cast<double>(settings.global_batch * seq_len),
                  .tallies = micro_batches,
                  .reduction = settings.reduce,
                  .bucket_size = settings.bucket_size,
                  .overlap = !settings.no_overlap,
                  .defer_gather = true,
                  .check_every = settings.check_every.value_or(sizes.check_period),
                  .compare_every = settings.compare_every,
                  .share_weights = true,
                  .zero = settings.zero,
                  .shard_ranks = static_cast<int>(settings.shard_ranks),
                  .moment_dtype = settings.moment_dtype,
                  .seed = static_cast<std::uint64_t>(settings.seed),
                  .skip_spikes = settings.skip_spikes,
                  .noise_scale = settings.noise_scale};
  if (settings.budget.epochs) options.schedule = {};
  if (const std::optional<Group> muon = muon_group_of(settings)) options.groups = {*muon};
  if (settings.check_all) options.check_bytes = 0;
  if (has_rounds(options)) options.micro_batches = micro_batches;
  validate(options);
  options.bucket_size =
      settings.bucket_size.value_or(default_bucket_size(sizes, shard_rank_count(options, ranks)));
  return options;
}

}  // namespace

StepShape shape_step(const TrainSettings& settings, const ModelConfig& config, int ranks,
                     const WorkSizes& sizes, std::optional<double> room) {
  check_counts(settings);
  const Index seq_len = choose_seq_len(settings.seq_len, config);
  const Index micro_batch = MicroBatches{settings, config, sizes, seq_len}.choose(ranks, room);
  return {seq_len, micro_batch, options_of(settings, seq_len, micro_batch, ranks, sizes)};
}

void require_weights_to_adapt(const ModelSource& source) {
  require(!source.config().lora.is_on() || source.has_weights(),
          "--lora-rank adapts a trained model, and --model {} has no weights", source.name());
}

namespace {

/// What a plan has beside its data.
struct ModelPlan {
  StepShape shape;
  Index roomy_micro_batch;
  std::vector<Parameter> parameters;
  MemoryNeed memory;
};

ModelPlan plan_model(const TrainSettings& settings, const ModelSource& source,
                     const Runtime& runtime, const Notify& notify) {
  require_weights_to_adapt(source);
  const WorkSizes& sizes = runtime.backend().sizes;
  const auto shape_within = [&](std::optional<double> room) {
    return shape_step(settings, source.config(), runtime.world().size(), sizes, room);
  };
  auto parameters = parameters_of(settings, source.model().params.specs());
  const StepShape roomy = shape_within(std::numeric_limits<double>::infinity());
  const ParamLayout layout =
      for_option("--model", [&] { return plan_layout(runtime, parameters, roomy.options); });
  const auto [seq_len, micro_batch, options] =
      shape_within(runtime.room_beside(memory_need(layout, roomy.options)));

  MemoryNeed memory = memory_need(layout, options);
  const double activations =
      MicroBatches{settings, source.config(), sizes, seq_len}.bytes(micro_batch);
  memory.device_bytes += activations;
  runtime.require_memory(memory,
                         fmt::format("--model {} at --micro-batch {}", settings.model, micro_batch),
                         stage_that_fits(runtime, parameters, options, activations) +
                             "lower --micro-batch or --seq-len, try --recompute, use more hosts or "
                             "GPUs, or take a smaller model");
  if (source.config_file().dropout != DropoutRates{} && !settings.tuning.dropout &&
      !settings.tuning.has_dropout_of_config)
    notify("the model's config asks for dropout, which is not applied without --dropout config");
  if (!settings.micro_batch && options.micro_batches > 0 && micro_batch > 1 &&
      options.micro_batches < runtime.world().size()) {
    notify(fmt::format("only {} ranks have a micro-batch; lower --micro-batch to use all",
                       options.micro_batches));
  }
  const Index small_batches = std::min(ceil_div(settings.global_batch, micro_batch),
                                       term_count(options, runtime.world().size()));
  if (settings.noise_scale && small_batches < 2) {
    notify(
        "--noise-scale will be null, since a step has a single small batch. Give a lower "
        "--micro-batch, with several ranks, --zero 2 or --reduce ordered");
  }
  return {{seq_len, micro_batch, options}, roomy.micro_batch, std::move(parameters), memory};
}

}  // namespace

TrainPlan plan_training(const TrainSettings& settings, const Runtime& runtime,
                        const Notify& notify) {
  const HostGroup& world = runtime.world();
  VerifiedModel opened = open_model(world, model_request(settings));
  ModelPlan model = [&] {
    const SlowWork slow("the opening of the model");
    return world.run_and_sync_errors(
        [&] { return plan_model(settings, opened.source, runtime, notify); });
  }();
  RunData data = open_run_data(settings, opened.source, model.shape.seq_len, world, notify);
  ExportFiles exported(opened);
  world.run_and_sync_errors([&] {
    model.shape.options.schedule =
        schedule_of(settings, model.shape.seq_len, data.training.count());
    validate(model.shape.options);
    if (world.is_root()) exported.note_data(data, notify);
  });
  return {settings,
          std::move(opened.source),
          opened.base,
          std::move(exported),
          std::move(data),
          model.shape.micro_batch,
          model.roomy_micro_batch,
          std::move(model.parameters),
          model.shape.options,
          model.memory};
}

}  // namespace lockstep
