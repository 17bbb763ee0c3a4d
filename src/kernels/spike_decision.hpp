#pragma once

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/host_device.hpp"
#include "kernels/optimizer_ops.hpp"

// The part of the guard's decision that concerns spikes. `Team` is as in step_decision.hpp.

namespace lockstep {

template <class Team>
LOCKSTEP_HOST_DEVICE void sum_tensor_squares(const TensorSquaresArgs& args, Index tensor) {
  double sum = 0;
  for (Index run = args.first_runs[tensor]; run < args.first_runs[tensor + 1]; ++run) {
    const Range blocks = args.runs[run];
    for (Index i = blocks.begin + Team::member(); i < blocks.end; i += Team::size())
      sum += args.stats[i].sum_squares;
  }
  sum = Team::sum(sum);
  if (Team::member() == 0) args.squares[tensor] = sum;
}

/// How many standard deviations `norm` is above the recent mean; or 0, if there are too few norms.
template <class Team>
LOCKSTEP_HOST_DEVICE double deviations_of(double norm, const NormHistory& history) {
  const Index size = history.size();
  if (size < NormHistory::kLength / 2) return 0;
  double sum = 0;
  for (Index i = Team::member(); i < size; i += Team::size()) sum += history[i];
  const double mean = Team::sum(sum) / static_cast<double>(size);
  double squares = 0;
  for (Index i = Team::member(); i < size; i += Team::size())
    squares += (history[i] - mean) * (history[i] - mean);
  const double deviation = std::sqrt(Team::sum(squares) / static_cast<double>(size - 1));
  // Equal norms have no deviation, and their mean is rounded.
  return (norm - mean) / std::fmax(deviation, std::fmax(1e-6 * mean, DBL_MIN));
}

/// Fills result.rises, from the largest factor down.
template <class Team>
LOCKSTEP_HOST_DEVICE void find_rises(const DecideArgs& args, double unscale, StepResult& result) {
  // A key orders by factor and then by tensor, since positive floats are in the order of their
  // bits.
  Index last_key = INT64_MAX;
  for (NormRise& rise : result.rises) {
    Index own_key = 0;
    for (Index tensor = Team::member(); tensor < args.tensor_count; tensor += Team::size()) {
      const double usual = args.usual_norms[tensor];
      const double factor =
          usual > 0 ? std::sqrt(args.tensor_squares[tensor]) * unscale / usual : 0;
      const Index key =
          Index{std::bit_cast<std::int32_t>(static_cast<float>(factor))} << 32 | tensor;
      if (factor > 1 && key < last_key && key > own_key) own_key = key;
    }
    last_key = -Team::least(-own_key);
    if (last_key > 0)
      rise = {static_cast<std::int32_t>(last_key),
              std::bit_cast<float>(static_cast<std::int32_t>(last_key >> 32))};
  }
}

/// For a gradient that is otherwise fit for an update.
template <class Team>
LOCKSTEP_HOST_DEVICE void judge_spike(const DecideArgs& args, double unscale, StepResult& result) {
  constexpr double kUsualThreshold = 6;
  const double deviations = deviations_of<Team>(result.grad_norm, *args.history);
  if (deviations > (args.skip_spikes > 0 ? args.skip_spikes : kUsualThreshold)) {
    result.spike_deviations = deviations;
    if (args.skip_spikes > 0) result.skip = SkipReason::spike;
    return find_rises<Team>(args, unscale, result);
  }
  constexpr double kShareOfNew = 1.0 / 32;
  for (Index tensor = Team::member(); tensor < args.tensor_count; tensor += Team::size()) {
    const double norm = std::sqrt(args.tensor_squares[tensor]) * unscale;
    double& usual = args.usual_norms[tensor];
    usual += (usual > 0 ? kShareOfNew : 1) * (norm - usual);
  }
}

}  // namespace lockstep
