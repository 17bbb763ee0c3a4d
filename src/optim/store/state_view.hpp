#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/device_array.hpp"
#include "optim/store/stores.hpp"

namespace lockstep {

/// The counters that every rank has, and whole tensors into and out of the ranks' shards.
class AdamState {
 public:
  AdamState(const StepContext& context, const ParamLayout& layout, TensorStore& store,
            const LossScaling& scaling);

  /// Collective, with rank 0's values. A master goes to every rank's weights too.
  void write(Quantity quantity, ParamId id, std::span<const float> values);
  /// Collective. Empty on any rank but 0.
  std::vector<float> read(Quantity quantity, ParamId id) const;
  /// A master that still rounds to its weight keeps its finer digits.
  void take_masters_from_weight(ParamId id);
  /// Collective. The same for all.
  void take_masters_from_weights();
  /// To before the first step, but for weights and masters.
  void reset();

  const DeviceArray<StepCounters>& counters() const { return counters_; }
  /// By tensor, since a tensor without a gradient does not advance.
  const DeviceArray<std::uint64_t>& update_counts() const { return update_counts_; }
  void set_counts(std::uint64_t updates, const std::vector<std::uint64_t>& update_counts);
  void restore(const StepCounters& counters, const std::vector<std::uint64_t>& update_counts);
  /// Before each step. Throws StepOverflowError if a count is at its limit.
  void reserve_update();

 private:
  /// Afterwards no rank is still at work on them, and rank 0 may change them.
  void meet_if_weights_are_shared() const;
  void require_quantity(Quantity quantity, ParamId id) const;
  std::vector<float> download_floats(TensorView from) const;
  void take_changed(TensorView weights, TensorView masters);

  StepContext context_;
  const ParamLayout& layout_;
  TensorStore& store_;
  StepCounters first_counters_;
  DeviceArray<StepCounters> counters_;
  DeviceArray<std::uint64_t> update_counts_;
  /// No count exceeds this. The host keeps it so as not to ask the device.
  std::uint64_t most_updates_ = 0;
};

}  // namespace lockstep
