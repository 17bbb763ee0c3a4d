#pragma once

#include <cstdint>
#include <vector>

#include "core/device_array.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// The counts, the loss scale and the recent norms, of which every rank's device has a copy.
/// Reading waits for it.
class StepCounts {
 public:
  StepCounts(const StepContext& context, Index tensors, const LossScaling& scaling);

  StepCounters counters() const { return counters_.download(context_.stream).front(); }
  /// By tensor, since a tensor without a gradient does not advance.
  std::vector<std::uint64_t> update_counts() const {
    return update_counts_.download(context_.stream);
  }
  StepCounters* counters_on_device() const { return counters_.data(); }
  std::uint64_t* update_counts_on_device() const { return update_counts_.data(); }
  NormHistory history() const { return history_.download(context_.stream).front(); }
  /// By tensor.
  std::vector<double> usual_norms() const { return usual_norms_.download(context_.stream); }
  NormHistory* history_on_device() const { return history_.data(); }
  double* usual_norms_on_device() const { return usual_norms_.data(); }
  const LossScaling& loss_scaling() const { return scaling_; }

  void set_counts(std::uint64_t updates, const std::vector<std::uint64_t>& update_counts);
  void restore(const StepCounters& counters, const std::vector<std::uint64_t>& update_counts);
  void restore_norms(const NormHistory& history, const std::vector<double>& usual_norms);
  void reset();
  /// Before each step. Throws StepOverflowError if a count is at its limit.
  void reserve_update();

 private:
  StepCounters first_counters() const;

  StepContext context_;
  LossScaling scaling_;
  DeviceArray<StepCounters> counters_;
  DeviceArray<std::uint64_t> update_counts_;
  DeviceArray<NormHistory> history_;
  DeviceArray<double> usual_norms_;
  /// No count exceeds this. The host keeps it so as not to ask the device.
  std::uint64_t most_updates_ = 0;
};

}  // namespace lockstep
