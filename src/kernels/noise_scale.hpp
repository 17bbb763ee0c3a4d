#pragma once

#include "core/host_device.hpp"
#include "kernels/optimizer_ops.hpp"

// The gradient noise scale of McCandlish and others (2018); docs/scaling.md defines it. `Team` is
// as in step_decision.hpp.

namespace lockstep {

/// The sum of one field, in an order that depends on `count` and the team's size alone.
template <class Team, class Entry>
LOCKSTEP_HOST_DEVICE double total(const Entry* entries, Index count, double Entry::* field) {
  double sum = 0;
  for (Index i = Team::member(); i < count; i += Team::size()) sum += entries[i].*field;
  return Team::sum(sum);
}

template <class Team>
LOCKSTEP_HOST_DEVICE void add_small_batch(const SmallBatchArgs& args) {
  const double squares = total<Team>(args.stats, args.stats_count, &BlockStats::sum_squares);
  const double tallied = total<Team>(args.tallies, args.tally_count, &LossTally::count);
  if (Team::member() != 0) return;
  SmallBatchSums& sums = *args.sums;
  const double size = args.tally_count > 0 ? tallied - sums.sizes : 1;
  if (size <= 0) return;
  sums = {sums.mean_squares + squares / (size * size), sums.inverse_sizes + 1 / size,
          sums.sizes + size, sums.batches + 1};
}

/// A count that came from the host is shared evenly among its rank's batches.
template <class Team>
LOCKSTEP_HOST_DEVICE SmallBatchSums all_small_batches(const DecideArgs& args) {
  const bool is_counted_by_host = args.nominal_count > 0 && args.tally_count == 0;
  SmallBatchSums own;
  for (Index rank = Team::member(); rank < args.ranks; rank += Team::size()) {
    const SmallBatchSums& sums = args.small_batches[rank];
    if (sums.batches == 0) continue;
    const double size = is_counted_by_host ? args.entries[rank].count / sums.batches : 1;
    if (size <= 0) continue;
    own = {own.mean_squares + sums.mean_squares / (size * size),
           own.inverse_sizes + sums.inverse_sizes / size, own.sizes + sums.sizes * size,
           own.batches + sums.batches};
  }
  own.mean_squares = Team::sum(own.mean_squares);
  own.inverse_sizes = Team::sum(own.inverse_sizes);
  own.sizes = Team::sum(own.sizes);
  own.batches = Team::sum(own.batches);
  return own;
}

/// For one member. `unscale` turns the summed gradient into the mean one.
LOCKSTEP_HOST_DEVICE inline void track_noise(const SmallBatchSums& all, double unscale,
                                             StepCounters& counters, StepResult& result) {
  constexpr double kShareOfNew = 0.01;
  if (!result.skipped() && all.batches > 1) {
    const double whole = result.grad_norm * result.grad_norm;
    const double small = unscale * all.sizes * unscale * all.sizes * all.mean_squares / all.batches;
    const double noise = (small - whole) / (all.inverse_sizes / all.batches - 1 / all.sizes);
    // Both start from 0, which their ratio does not show.
    counters.gradient_noise += kShareOfNew * (noise - counters.gradient_noise);
    counters.gradient_signal +=
        kShareOfNew * (whole - noise / all.sizes - counters.gradient_signal);
  }
  if (counters.gradient_signal > 0)
    result.noise_scale = counters.gradient_noise / counters.gradient_signal;
}

}  // namespace lockstep
