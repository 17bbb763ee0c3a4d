#include "optim/options.hpp"

#include <cfloat>

#include "core/error.hpp"

namespace lockstep {
namespace {

// Each test is written so that a NaN fails it. The kernels work in fp32, hence its limits.

void require_not_negative(double value, std::string_view name) {
  require(value >= 0 && value <= FLT_MAX, "{} must be finite and not negative, not {}", name,
          value);
}

void require_positive(double value, std::string_view name) {
  require(value >= FLT_MIN && value <= FLT_MAX, "{} must be positive and finite in fp32, not {}",
          name, value);
}

void require_beta(double value, std::string_view name) {
  require(value >= 0 && value < 1, "{} must be at least 0 and below 1, not {}", name, value);
}

void validate(const Schedule& schedule) {
  require_not_negative(schedule.lr, "--lr");
  require_not_negative(schedule.min_lr, "--min-lr");
  require(schedule.kind == ScheduleKind::constant || schedule.min_lr <= schedule.lr,
          "--min-lr {} exceeds --lr {}", schedule.min_lr, schedule.lr);
  require(schedule.warmup >= 0, "--warmup must not be negative, not {}", schedule.warmup);
}

void validate(const LossScaling& scaling) {
  require_positive(scaling.initial, "--loss-scale");
  if (!scaling.dynamic) return;
  require_positive(scaling.floor, "the loss scale's floor");
  require_positive(scaling.ceiling, "the loss scale's ceiling");
  require(scaling.floor <= scaling.initial && scaling.initial <= scaling.ceiling,
          "--loss-scale {} is not between its floor {} and its ceiling {}", scaling.initial,
          scaling.floor, scaling.ceiling);
  require(scaling.growth_interval > 0, "the loss scale's growth interval must be positive, not {}",
          scaling.growth_interval);
}

}  // namespace

void validate(const StepOptions& options) {
  const AdamWOptions& adamw = options.adamw;
  const double lr = adamw.schedule.lr;
  validate(adamw.schedule);
  validate(adamw.loss_scaling);
  require_beta(adamw.beta1, "--beta1");
  require_beta(adamw.beta2, "--beta2");
  require_positive(adamw.eps, "--eps");
  require_not_negative(adamw.weight_decay, "--weight-decay");
  require(adamw.max_norm == 0 || (adamw.max_norm >= FLT_MIN && adamw.max_norm <= FLT_MAX),
          "--clip must be positive and finite in fp32, or 0 for none, not {}", adamw.max_norm);
  require(lr * adamw.weight_decay <= FLT_MAX, "--lr times --weight-decay overflows");
  require(lr / (1 - adamw.beta1) <= FLT_MAX, "--lr divided by 1 minus --beta1 overflows");

  require(options.weight_dtype != DType::fp64 && options.gradient_dtype != DType::fp64,
          "weights and gradients must be fp32, bf16 or fp16");
  require(options.bucket_elements > 0, "--bucket-size must be positive, not {}",
          options.bucket_elements);
  require(options.check_every >= 0, "--check-every must not be negative, not {}",
          options.check_every);
  require_not_negative(options.nominal_tokens, "the nominal token count");
  require(options.micro_batches >= 0 && (options.nominal_tokens > 0) == (options.micro_batches > 0),
          "weighting by tokens needs both a nominal count and a number of micro-batches");
}

}  // namespace lockstep
