#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/host_device.hpp"
#include "kernels/optimizer_ops.hpp"

// The rules of the step, written once for every back end: plain functions of plain data. All ranks
// run them on the same bits, and so come to the same decision.
//
// A team of threads decides together. Team::member() numbers them from 0 to Team::size(), and
// Team::sum() and Team::least() wait for all members, and give each the same result.

namespace lockstep {

LOCKSTEP_HOST_DEVICE inline double learning_rate(const Schedule& schedule, std::uint64_t updates) {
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

/// The sum of one field, in an order that depends on `count` and the team's size alone.
template <class Team, class Entry>
LOCKSTEP_HOST_DEVICE double total(const Entry* entries, Index count, double Entry::* field) {
  double sum = 0;
  for (Index i = Team::member(); i < count; i += Team::size()) sum += entries[i].*field;
  return Team::sum(sum);
}

/// The first tensor with an element that is not finite or exceeds `limit`, or -1.
template <class Team>
LOCKSTEP_HOST_DEVICE std::int32_t first_tensor_beyond(const DecideArgs& args, double limit) {
  Index first = args.block_count;
  for (Index block = Team::member(); block < args.block_count; block += Team::size()) {
    const BlockStats stats = args.stats[block];
    if (block < first && (!std::isfinite(stats.sum_squares) || stats.largest > limit))
      first = block;
  }
  first = Team::least(first);
  return first < args.block_count ? args.blocks[first].tensor : -1;
}

/// What turns the summed gradient into that of the mean loss.
LOCKSTEP_HOST_DEVICE inline double unscale_factor(const DecideArgs& args,
                                                  const StepResult& result) {
  if (args.nominal_tokens == 0) return 1 / (result.loss_scale * args.ranks);
  return result.tokens > 0 ? args.nominal_tokens / result.tokens / result.loss_scale : 0;
}

template <class Team>
LOCKSTEP_HOST_DEVICE StepResult judge_gradient(const DecideArgs& args) {
  // v averages squares, so it stays finite as long as every square does, with room to round.
  constexpr double kLargestSquarable = 0x1p63;

  StepResult result;
  result.lr = learning_rate(args.options.schedule, args.counters->updates);
  result.loss_scale = args.counters->loss_scale;
  result.loss = total<Team>(args.tallies, args.tally_count, &LossTally::loss);
  result.tokens = total<Team>(args.tallies, args.tally_count, &LossTally::tokens);
  if (result.tokens > 0) result.loss /= result.tokens;

  const double unscale = unscale_factor(args, result);
  if (unscale == 0) {
    result.skip = SkipReason::no_tokens;
    return result;
  }

  const double sum_squares = total<Team>(args.stats, args.block_count, &BlockStats::sum_squares);
  result.grad_norm = std::sqrt(sum_squares) * unscale;
  if (!std::isfinite(result.grad_norm)) {
    result.skip = SkipReason::not_finite;
    result.bad_tensor = first_tensor_beyond<Team>(args, DBL_MAX);
    return result;
  }

  if (args.options.max_norm > 0) {
    result.clip_factor = std::fmin(1.0, args.options.max_norm / (result.grad_norm + 1e-6));
  }
  const double limit = std::fmin(double{FLT_MAX}, kLargestSquarable / result.clip_factor);
  result.bad_tensor = first_tensor_beyond<Team>(args, limit / unscale);
  if (result.bad_tensor >= 0) result.skip = SkipReason::too_large;
  return result;
}

LOCKSTEP_HOST_DEVICE inline UpdateCoefficients update_coefficients(const DecideArgs& args,
                                                                   const StepResult& result,
                                                                   std::uint64_t update,
                                                                   bool decays) {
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

LOCKSTEP_HOST_DEVICE inline void advance_counters(const LossScaling& scaling, SkipReason skip,
                                                  StepCounters& counters) {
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

template <class Team>
LOCKSTEP_HOST_DEVICE void decide_step(const DecideArgs& args) {
  StepResult result = judge_gradient<Team>(args);
  for (Index tensor = Team::member(); tensor < args.tensor_count; tensor += Team::size()) {
    const bool active = !result.skipped() && args.ranks_without_gradient[tensor] < args.ranks;
    args.coefficients[tensor] = {};
    if (!active) continue;
    const std::uint64_t update = ++args.update_counts[tensor];
    args.coefficients[tensor] = update_coefficients(args, result, update, args.decays[tensor] != 0);
  }
  // All members read the counters before the first sum.
  if (Team::member() != 0) return;
  advance_counters(args.options.loss_scaling, result.skip, *args.counters);
  result.skips_in_a_row = args.counters->skips_in_a_row;
  *args.result = result;
}

}  // namespace lockstep
