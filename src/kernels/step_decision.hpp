#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/host_device.hpp"
#include "kernels/noise_scale.hpp"
#include "kernels/optimizer_ops.hpp"
#include "kernels/spike_decision.hpp"

// The guard's decision, written once for every back end: plain functions of plain data. All ranks
// run them on the same bits, and so come to the same decision.
//
// A team of threads decides together. Team::member() numbers them from 0 to Team::size(), and
// Team::sum() and Team::least() wait for all members, and give each the same result.

namespace lockstep {

LOCKSTEP_HOST_DEVICE inline double rate_factor(const Schedule& schedule, std::uint64_t updates) {
  constexpr double kWsdDecayShare = 0.2;
  const auto done = static_cast<double>(updates);
  const auto warmup = static_cast<double>(schedule.warmup);
  const auto steps = static_cast<double>(schedule.steps);
  if (done < warmup) return (done + 1) / warmup;

  const double left = done < steps ? (steps - done) / (steps - warmup) : 0;
  const double span = 1 - schedule.floor;
  switch (schedule.kind) {
    case ScheduleKind::cosine:
      return schedule.floor + span * (1 - std::cos(std::numbers::pi * left)) / 2;
    case ScheduleKind::linear: return schedule.floor + span * left;
    case ScheduleKind::wsd: {
      const double share = schedule.decay_steps > 0
                               ? static_cast<double>(schedule.decay_steps) / (steps - warmup)
                               : kWsdDecayShare;
      return schedule.floor + span * (left > 0 ? std::fmin(1.0, left / share) : 0);
    }
    default: return 1;
  }
}

/// Makes result number `index`.
template <class Team>
LOCKSTEP_HOST_DEVICE void fold_stats(const FoldArgs& args, Index index) {
  constexpr Index kNone = INT64_MAX;
  const Range range = piece_of({0, args.count}, kFoldWidth, index);
  const BlockStats* stats = args.from + range.begin;
  const double sum_squares = total<Team>(stats, range.size(), &BlockStats::sum_squares);
  double own_largest = 0;
  for (Index i = Team::member(); i < range.size(); i += Team::size())
    own_largest = std::fmax(own_largest, stats[i].largest);
  // Numbers that are not negative are in the order of their bits.
  const auto largest = std::bit_cast<double>(-Team::least(-std::bit_cast<Index>(own_largest)));
  Index tensor = kNone;
  for (Index i = Team::member(); i < range.size(); i += Team::size()) {
    const bool is_named = std::isfinite(sum_squares) ? stats[i].largest == largest
                                                     : !std::isfinite(stats[i].sum_squares);
    const auto candidate = static_cast<Index>(stats[i].tensor);
    if (is_named && candidate < tensor) tensor = candidate;
  }
  tensor = Team::least(tensor);
  if (Team::member() == 0)
    args.to[index] = {sum_squares, largest, tensor == kNone ? 0 : static_cast<double>(tensor)};
}

/// The first tensor with an element that is not finite or exceeds `limit`, or -1.
template <class Team>
LOCKSTEP_HOST_DEVICE std::int32_t first_tensor_beyond(const DecideArgs& args, double limit) {
  Index first = args.tensor_count;
  for (Index block = Team::member(); block < args.stats_count; block += Team::size()) {
    const BlockStats stats = args.stats[block];
    if (std::isfinite(stats.sum_squares) && stats.largest <= limit) continue;
    const auto tensor = static_cast<Index>(stats.tensor);
    first = tensor < first ? tensor : first;
  }
  first = Team::least(first);
  return first < args.tensor_count ? static_cast<std::int32_t>(first) : -1;
}

template <class Team>
LOCKSTEP_HOST_DEVICE std::int32_t last_tensor_not_finite(const DecideArgs& args) {
  Index last = -1;
  for (Index tensor = Team::member(); tensor < args.tensor_count; tensor += Team::size()) {
    if (!std::isfinite(args.tensor_squares[tensor])) last = tensor;
  }
  return static_cast<std::int32_t>(-Team::least(-last));
}

template <class Team>
LOCKSTEP_HOST_DEVICE bool ranks_disagree(const DecideArgs& args) {
  double dissenters = 0;
  for (Index rank = Team::member(); rank < args.ranks; rank += Team::size()) {
    if (args.entries[rank].step_fingerprint != args.entries[0].step_fingerprint ||
        args.entries[rank].groups_fingerprint != args.entries[0].groups_fingerprint) {
      ++dissenters;
    }
  }
  return Team::sum(dissenters) > 0;
}

/// What turns the summed gradient into that of the mean loss.
LOCKSTEP_HOST_DEVICE inline double unscale_factor(const DecideArgs& args,
                                                  const StepResult& result) {
  if (args.nominal_count == 0) return 1 / (result.loss_scale * static_cast<double>(args.terms));
  return args.nominal_count / result.count / result.loss_scale;
}

/// Decides all that does not depend on the gradient.
template <class Team>
LOCKSTEP_HOST_DEVICE StepResult open_step(const DecideArgs& args) {
  StepResult result;
  result.loss_scale = args.gradient_scale > 0 ? args.gradient_scale : args.counters->loss_scale;
  result.loss = total<Team>(args.tallies, args.tally_count, &LossTally::loss);
  result.count = total<Team>(args.tallies, args.tally_count, &LossTally::count) +
                 total<Team>(args.entries, args.ranks, &RankEntry::count);
  if (result.count > 0) result.loss /= result.count;
  result.stop_requested = total<Team>(args.entries, args.ranks, &RankEntry::wants_stop) > 0;
  for (int rank = 0; rank < args.ranks; ++rank) {
    if (args.entries[rank].busy_seconds > result.slowest_seconds) {
      result.slowest_rank = rank;
      result.slowest_seconds = args.entries[rank].busy_seconds;
    }
  }

  const bool has_examples = result.count > 0 && result.count <= DBL_MAX;
  if (total<Team>(args.entries, args.ranks, &RankEntry::wants_skip) > 0) {
    result.skip = SkipReason::requested;
  } else if (ranks_disagree<Team>(args)) {
    result.skip = SkipReason::ranks_disagree;
  } else if (args.nominal_count > 0 && !has_examples) {
    result.skip = SkipReason::no_examples;
  }
  return result;
}

template <class Team>
LOCKSTEP_HOST_DEVICE void judge_gradient(const DecideArgs& args, StepResult& result) {
  const double unscale = unscale_factor(args, result);
  const double sum_squares = total<Team>(args.stats, args.stats_count, &BlockStats::sum_squares);
  result.grad_norm = std::sqrt(sum_squares) * unscale;
  if (!std::isfinite(result.grad_norm)) {
    result.skip = SkipReason::not_finite;
    result.bad_tensor = first_tensor_beyond<Team>(args, DBL_MAX);
    result.last_bad_tensor = last_tensor_not_finite<Team>(args);
    return;
  }

  if (args.max_norm > 0) {
    result.clip_factor = std::fmin(1.0, args.max_norm / (result.grad_norm + 1e-6));
  }
  const double limit = std::fmin(double{FLT_MAX}, args.largest_gradient / result.clip_factor);
  result.bad_tensor = first_tensor_beyond<Team>(args, limit / unscale);
  result.last_bad_tensor = result.bad_tensor;
  if (result.bad_tensor < 0) return judge_spike<Team>(args, unscale, result);
  result.skip = SkipReason::too_large;
}

template <class Team>
LOCKSTEP_HOST_DEVICE void write_tensor_norms(const DecideArgs& args, double unscale) {
  if (args.tensor_norms == nullptr) return;
  for (Index tensor = Team::member(); tensor < args.tensor_count; tensor += Team::size())
    args.tensor_norms[tensor] = unscale > 0 ? std::sqrt(args.tensor_squares[tensor]) * unscale : 0;
}

template <class Team>
LOCKSTEP_HOST_DEVICE void number_updates(const DecideArgs& args, const StepResult& result) {
  for (Index tensor = Team::member(); tensor < args.tensor_count; tensor += Team::size()) {
    const bool is_updated = !result.skipped() && !args.tensors[tensor].frozen &&
                            args.ranks_without_gradient[tensor] < args.ranks;
    args.update_numbers[tensor] = is_updated ? ++args.update_counts[tensor] : 0;
  }
}

LOCKSTEP_HOST_DEVICE inline void advance_counters(const DecideArgs& args,
                                                  const StepResult& result) {
  const SkipReason skip = result.skip;
  StepCounters& counters = *args.counters;
  const LossScaling& scaling = args.loss_scaling;
  const bool dynamic = scaling.dynamic && args.gradient_scale == 0;
  const auto rescale = [&](double factor) {
    const double scale = std::fmax(scaling.floor, counters.loss_scale * factor);
    counters.loss_scale = static_cast<float>(std::fmin(scaling.ceiling, scale));
    counters.clean_steps = 0;
  };
  if (skip == SkipReason::none) {
    ++counters.updates;
    counters.skips_in_a_row = 0;
    if (dynamic && ++counters.clean_steps >= scaling.growth_interval) rescale(2);
  } else {
    ++counters.skips;
    ++counters.skips_in_a_row;
    // Neither the other reasons nor a forward pass that overflows depend on the scale.
    if (dynamic && skip == SkipReason::not_finite && std::isfinite(result.loss)) rescale(0.5);
  }
  // A skipped spike counts too, so that a lasting change of level is taken up.
  if (skip == SkipReason::none || skip == SkipReason::spike) args.history->add(result.grad_norm);
}

template <class Team>
LOCKSTEP_HOST_DEVICE void decide_step(const DecideArgs& args) {
  const double factor = rate_factor(args.schedule, args.counters->updates);
  StepResult result = open_step<Team>(args);
  result.lr = factor * *args.lr;
  const double unscale = result.skipped() ? 0 : unscale_factor(args, result);
  write_tensor_norms<Team>(args, unscale);
  if (!result.skipped()) judge_gradient<Team>(args, result);
  number_updates<Team>(args, result);
  const SmallBatchSums small =
      args.small_batches != nullptr ? all_small_batches<Team>(args) : SmallBatchSums{};
  Team::sum(0.0);  // Waits until all members have read the counters and the history.
  if (Team::member() != 0) return;
  if (!result.skipped()) *args.factors = {unscale, result.clip_factor, factor};
  if (args.small_batches != nullptr) track_noise(small, unscale, *args.counters, result);
  advance_counters(args, result);
  result.skips_in_a_row = args.counters->skips_in_a_row;
  *args.result = result;
}

}  // namespace lockstep
