#include "optim/guard/step_counts.hpp"

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

StepCounts::StepCounts(const StepContext& context, Index tensors, const LossScaling& scaling)
    : context_(context),
      scaling_(scaling),
      counters_(context.device, context.stream, {first_counters()}),
      update_counts_(context.device, context.stream, std::vector<std::uint64_t>(tensors)),
      history_(context.device, context.stream, {NormHistory{}}),
      usual_norms_(context.device, context.stream, std::vector<double>(tensors)) {
  scaling_.initial = first_scale(scaling);  // Kernels get no empty field.
}

StepCounters StepCounts::first_counters() const {
  return {.loss_scale = static_cast<float>(first_scale(scaling_))};
}

void StepCounts::restore(const StepCounters& counters,
                         const std::vector<std::uint64_t>& update_counts) {
  counters_.upload(context_.stream, {counters});
  set_counts(counters.updates, update_counts);
}

void StepCounts::restore_norms(const NormHistory& history, const std::vector<double>& usual_norms) {
  history_.upload(context_.stream, {history});
  usual_norms_.upload(context_.stream, usual_norms);
}

void StepCounts::reset() {
  restore(first_counters(), std::vector<std::uint64_t>(update_counts_.size()));
  restore_norms({}, std::vector<double>(usual_norms_.size()));
}

void StepCounts::set_counts(std::uint64_t updates,
                            const std::vector<std::uint64_t>& update_counts) {
  context_.ops.store({updates, &counters_.data()->updates}, context_.stream);
  update_counts_.upload(context_.stream, update_counts);
  most_updates_ = updates;
  for (const std::uint64_t count : update_counts) most_updates_ = std::max(most_updates_, count);
}

void StepCounts::reserve_update() {
  constexpr std::uint64_t kMost = std::numeric_limits<std::uint64_t>::max();
  if (most_updates_ == kMost) {
    // Skipped steps may have left the true counts below the bound.
    set_counts(counters().updates, update_counts());
  }
  if (most_updates_ == kMost) {
    throw StepOverflowError("the count of updates would overflow 64 bits", Reach::all_ranks);
  }
  ++most_updates_;
}

}  // namespace lockstep
