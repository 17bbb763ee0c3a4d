#include "optim/option_checks.hpp"

#include <algorithm>
#include <cfloat>
#include <set>

#include "core/error.hpp"
#include "optim/group_table.hpp"

namespace lockstep {
namespace {

// Each test is written so that a NaN fails it. The kernels work in fp32, hence its limits.

template <class Value>
void require_option(bool holds, std::string_view name, Value value, std::string_view rule,
                    std::string_view group = {}) {
  require<OptionError>(holds, "`{}`{}{} must be {}, not {}", name,
                       group.empty() ? "" : " of group ", group, rule, value);
}

constexpr std::string_view kNotNegative = "finite and not negative";
constexpr std::string_view kPositive = "positive and finite in fp32";
constexpr std::string_view kBeta = "at least 0 and below 1";

constexpr Index kMostTallies = Index{1} << 32;

bool is_not_negative(double value) { return value >= 0 && value <= FLT_MAX; }
bool is_positive(double value) { return value >= FLT_MIN && value <= FLT_MAX; }
bool is_beta(double value) { return value >= 0 && value < 1; }

template <class Enum>
void require_choice(Enum value, Enum last, std::string_view name) {
  require_option(value <= last, name, static_cast<int>(value), "one of its named values");
}

void validate(const Schedule& schedule) {
  require_choice(schedule.kind, ScheduleKind::wsd, "schedule.kind");
  require_option(schedule.warmup >= 0, "schedule.warmup", schedule.warmup,
                 "a count that is not negative");
  require_option(schedule.steps > 0 || schedule.kind == ScheduleKind::constant, "schedule.steps",
                 schedule.steps, "positive for a rate that falls");
  require_option(schedule.floor >= 0 && schedule.floor <= 1, "schedule.floor", schedule.floor,
                 "from 0 to 1");
  if (schedule.decay_steps == 0) return;
  require<OptionError>(schedule.kind == ScheduleKind::wsd,
                       "`schedule.decay_steps` is for the `schedule.kind` wsd");
  const Index most = std::max<Index>(0, schedule.steps - schedule.warmup);
  require_option(schedule.decay_steps >= 0 && schedule.decay_steps <= most, "schedule.decay_steps",
                 schedule.decay_steps,
                 fmt::format("from 0 to the {} steps after the warm-up", most));
}

void validate(const LossScaling& scaling) {
  const double initial = first_scale(scaling);
  require_option(is_positive(initial), "loss_scaling.initial", initial, kPositive);
  if (!scaling.dynamic) return;
  require_option(is_positive(scaling.floor), "loss_scaling.floor", scaling.floor, kPositive);
  require_option(is_positive(scaling.ceiling), "loss_scaling.ceiling", scaling.ceiling, kPositive);
  require_option(
      scaling.floor <= initial && initial <= scaling.ceiling, "loss_scaling.initial", initial,
      fmt::format("between its floor {} and its ceiling {}", scaling.floor, scaling.ceiling));
  require_option(scaling.growth_interval > 0, "loss_scaling.growth_interval",
                 scaling.growth_interval, "positive");
}

void validate_max_norm(double max_norm) {
  require_option(max_norm == 0 || is_positive(max_norm), "max_norm", max_norm,
                 "positive and finite in fp32, or 0 for none");
}

void validate_rule(const Group& group) {
  const GroupSettings settings = resolve(group, {});
  require_choice(settings.rule, Rule::muon, "rule");
  require_choice(settings.muon_scaling, MuonScaling::original, "muon_scaling");
  require_option(is_beta(settings.momentum), "momentum", settings.momentum, kBeta, group.name);
  require<OptionError>(settings.rule == Rule::muon || !has_muon_settings(group),
                       "group {} has settings of Muon, which is not its `rule`", group.name);
}

void validate_sharding(const Options& options) {
  const int stage = zero_stage(options);
  const bool is_ordered = options.reduction == Reduction::ordered;
  require_option(stage >= 0 && stage <= 3, "zero", stage, "0, 1, 2 or 3");
  require_option(stage == 0 || options.sharded, "zero", stage, "0 where `sharded` is off");
  require<OptionError>(
      stage < 2 || options.reduction != Reduction::allreduce,
      "`reduction` allreduce keeps whole gradients, and so cannot go with `zero` {}", stage);
  require_option(options.pooled_units > 0, "pooled_units", options.pooled_units, "positive");
  require_option(options.shard_ranks >= 0, "shard_ranks", options.shard_ranks, "0 or more");
  require<OptionError>(options.shard_ranks == 0 || stage > 0,
                       "`shard_ranks` needs `zero` 1, 2 or 3");
  require<OptionError>(options.shard_ranks == 0 || !is_ordered,
                       "`shard_ranks` cannot go with `reduction` ordered");
  require_option(has_rounds(options) || options.micro_batches == 0, "micro_batches",
                 options.micro_batches, "0 unless the reduction is ordered, or `zero` is 2 or 3");
  require_option(
      options.micro_batches >= (is_ordered ? 1 : 0) && options.micro_batches <= kMostTallies,
      "micro_batches", options.micro_batches,
      is_ordered ? "from 1 to 2^32 in an ordered reduction" : "from 0 to 2^32");
}

}  // namespace

void validate(const AdamW& adamw, std::string_view group) {
  require_option(is_not_negative(adamw.lr), "lr", adamw.lr, kNotNegative, group);
  require_option(is_beta(adamw.beta1), "beta1", adamw.beta1, kBeta, group);
  require_option(is_beta(adamw.beta2), "beta2", adamw.beta2, kBeta, group);
  require_option(is_positive(adamw.eps), "eps", adamw.eps, kPositive, group);
  require_option(is_not_negative(adamw.weight_decay), "weight_decay", adamw.weight_decay,
                 kNotNegative, group);
  require_choice(adamw.eps_form, EpsilonForm::folded, "eps_form");
  require_option(adamw.lr * adamw.weight_decay <= FLT_MAX, "weight_decay", adamw.weight_decay,
                 "finite in fp32 when multiplied by `lr`", group);
  require_option(adamw.lr / (1 - adamw.beta1) <= FLT_MAX, "lr", adamw.lr,
                 "finite in fp32 when divided by 1 - `beta1`", group);
}

void validate(const Options& options) {
  validate(options.adamw);
  std::set<std::string_view> names{""};
  for (const Group& group : options.groups) {
    require<OptionError>(names.insert(group.name).second,
                         "each of `groups` needs a name of its own, not '{}'", group.name);
    validate(resolve(group, options.adamw), group.name);
    validate_rule(group);
  }
  validate(options.schedule);
  validate(options.loss_scaling);
  validate_max_norm(options.max_norm);
  require_option(is_not_negative(options.skip_spikes), "skip_spikes", options.skip_spikes,
                 kNotNegative);
  require_option(options.nominal_count >= 1 && options.nominal_count <= 0x1p63, "nominal_count",
                 options.nominal_count, "from 1 to 2^63");
  require_option(options.tallies >= 0 && options.tallies <= kMostTallies, "tallies",
                 options.tallies, "from 0 to 2^32");
  require_choice(options.reduction, Reduction::ordered, "reduction");
  validate_sharding(options);
  require_option(options.moment_dtype == DType::fp32 || options.moment_dtype == DType::bf16,
                 "moment_dtype", name_of(options.moment_dtype), "fp32 or bf16");
  require_option(options.check_bytes >= 0, "check_bytes", options.check_bytes, "0 or more");
  require_option(options.compare_every >= 0, "compare_every", options.compare_every,
                 "a count that is not negative");
  const Index bucket_size = options.bucket_size.value_or(1);
  require_option(bucket_size > 0, "bucket_size", bucket_size, "positive");
  const Index check_every = options.check_every.value_or(0);
  require_option(check_every >= 0, "check_every", check_every, "a count that is not negative");
}

void validate(const StepOptions& step, const Options& options) {
  validate_gradient_scale(step.gradient_scale.value_or(1));
  validate_max_norm(step.max_norm.value_or(0));
  require_option(step.count.value_or(0) >= 0, "count", step.count.value_or(0), "0 or more");
  require<OptionError>(step.count || step.skip || options.tallies > 0 || options.nominal_count == 1,
                       "`count` is needed in every step, since `nominal_count` is set");
}

void validate_gradient_scale(double scale) {
  require_option(scale > 0 && scale <= FLT_MAX && 1 / scale <= FLT_MAX, "gradient_scale", scale,
                 "positive and finite in fp32, with a finite reciprocal");
}

}  // namespace lockstep
