#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "kernels/optimizer_ops.hpp"

// The rules of the step, written once for every back end: plain functions of plain data. All ranks
// run them on the same bits, and so come to the same decision.

namespace lockstep {

inline double learning_rate(const Schedule& schedule, std::uint64_t updates) {
  constexpr double kWsdDecayShare = 0.2;
  const auto done = static_cast<double>(updates);
  const auto warmup = static_cast<double>(schedule.warmup);
  const auto steps = static_cast<double>(schedule.steps);
  if (done < warmup) return schedule.lr * (done + 1) / warmup;

  const double left = done < steps ? (steps - done) / (steps - warmup) : 0;
  const double span = schedule.lr - schedule.min_lr;
  switch (schedule.kind) {
    case ScheduleKind::cosine:
      return schedule.min_lr + span * (1 - std::cos(std::numbers::pi * left)) / 2;
    case ScheduleKind::linear: return schedule.min_lr + span * left;
    case ScheduleKind::wsd: return schedule.min_lr + span * std::fmin(1.0, left / kWsdDecayShare);
    default: return schedule.lr;
  }
}

/// Sums pairwise, by a tree that depends on `count` alone.
inline double total_sum_squares(const BlockStats* stats, Index count) {
  // subtrees[k] holds a finished subtree of 2^k leaves whenever bit k of the leaf count is set.
  double subtrees[64] = {};  // NOLINT(*-avoid-c-arrays): device code has no std::array
  for (Index leaf = 0; leaf < count; ++leaf) {
    double sum = stats[leaf].sum_squares;
    int level = 0;
    for (; (leaf >> level & 1) != 0; ++level) sum += subtrees[level];
    subtrees[level] = sum;
  }
  double total = 0;
  for (int level = 0; count >> level != 0; ++level) {
    if ((count >> level & 1) != 0) total += subtrees[level];
  }
  return total;
}

/// The first tensor with an element that is not finite or exceeds `limit`, or -1.
inline std::int32_t first_tensor_beyond(const DecideArgs& args, double limit) {
  for (Index block = 0; block < args.block_count; ++block) {
    const BlockStats& stats = args.stats[block];
    if (!std::isfinite(stats.sum_squares) || stats.largest > limit) {
      return args.blocks[block].tensor;
    }
  }
  return -1;
}

/// What turns the summed gradient into that of the mean loss.
inline double unscale_factor(const DecideArgs& args, const StepResult& result) {
  if (args.nominal_tokens == 0) return 1 / (result.loss_scale * args.ranks);
  return result.tokens > 0 ? args.nominal_tokens / result.tokens / result.loss_scale : 0;
}

inline StepResult judge_gradient(const DecideArgs& args) {
  // v is an average of squares, so it stays finite as long as every square does, with room to
  // round.
  constexpr double kLargestSquarable = 0x1p63;

  StepResult result;
  result.lr = learning_rate(args.options.schedule, args.counters->updates);
  result.loss_scale = args.counters->loss_scale;
  for (Index slot = 0; slot < args.tally_count; ++slot) {
    result.loss += args.tallies[slot].loss;
    result.tokens += args.tallies[slot].tokens;
  }
  if (result.tokens > 0) result.loss /= result.tokens;

  const double unscale = unscale_factor(args, result);
  if (unscale == 0) {
    result.skip = SkipReason::no_tokens;
    return result;
  }

  result.grad_norm = std::sqrt(total_sum_squares(args.stats, args.block_count)) * unscale;
  if (!std::isfinite(result.grad_norm)) {
    result.skip = SkipReason::not_finite;
    result.bad_tensor = first_tensor_beyond(args, DBL_MAX);
    return result;
  }

  if (args.options.max_norm > 0) {
    result.clip_factor = std::fmin(1.0, args.options.max_norm / (result.grad_norm + 1e-6));
  }
  const double limit = std::fmin(FLT_MAX, kLargestSquarable / result.clip_factor);
  result.bad_tensor = first_tensor_beyond(args, limit / unscale);
  if (result.bad_tensor >= 0) result.skip = SkipReason::too_large;
  return result;
}

inline UpdateCoefficients update_coefficients(const DecideArgs& args, const StepResult& result,
                                              std::uint64_t update, bool decays) {
  const AdamWOptions& options = args.options;
  // Either factor can be too small for fp32, as the clip is near a norm of 1e38. Moving a power of
  // two from one to the other evens them out, and changes no bit of the product.
  const double unscale = unscale_factor(args, result);
  const double shift = std::ldexp(1.0, (std::ilogb(unscale) - std::ilogb(result.clip_factor)) / 2);
  const double correction1 = 1 - std::pow(options.beta1, static_cast<double>(update));
  const double correction2 = 1 - std::pow(options.beta2, static_cast<double>(update));
  return {.active = true,
          .unscale = static_cast<float>(unscale / shift),
          .clip = static_cast<float>(result.clip_factor * shift),
          .beta1 = static_cast<float>(options.beta1),
          .rest1 = static_cast<float>(1 - options.beta1),
          .beta2 = static_cast<float>(options.beta2),
          .rest2 = static_cast<float>(1 - options.beta2),
          .decay = static_cast<float>(decays ? 1 - result.lr * options.weight_decay : 1),
          .step_size = static_cast<float>(result.lr / correction1),
          .v_correction = static_cast<float>(1 / std::sqrt(correction2)),
          .eps = static_cast<float>(options.eps)};
}

inline void advance_counters(const LossScaling& scaling, SkipReason skip, StepCounters& counters) {
  const auto rescale = [&](double factor) {
    const double scale = std::fmax(scaling.floor, counters.loss_scale * factor);
    counters.loss_scale = static_cast<float>(std::fmin(scaling.ceiling, scale));
    counters.clean_steps = 0;
  };
  if (skip == SkipReason::none) {
    ++counters.updates;
    counters.skips_in_a_row = 0;
    if (scaling.dynamic && ++counters.clean_steps >= scaling.growth_interval) rescale(2);
  } else {
    ++counters.skips;
    ++counters.skips_in_a_row;
    // The other reasons do not depend on the scale.
    if (scaling.dynamic && skip == SkipReason::not_finite) rescale(0.5);
  }
}

inline void decide_step(const DecideArgs& args) {
  StepResult result = judge_gradient(args);
  for (Index tensor = 0; tensor < args.tensor_count; ++tensor) {
    const bool active = !result.skipped() && args.ranks_without_gradient[tensor] < args.ranks;
    args.coefficients[tensor] = {};
    if (!active) continue;
    const std::uint64_t update = ++args.update_counts[tensor];
    args.coefficients[tensor] = update_coefficients(args, result, update, args.decays[tensor] != 0);
  }
  advance_counters(args.options.loss_scaling, result.skip, *args.counters);
  result.skips_in_a_row = args.counters->skips_in_a_row;
  *args.result = result;
}

}  // namespace lockstep
