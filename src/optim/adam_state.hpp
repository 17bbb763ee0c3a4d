#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/device_array.hpp"
#include "optim/options.hpp"
#include "optim/param_layout.hpp"

namespace lockstep {

enum class Quantity : std::uint8_t { master, m, v };

/// This rank's part of the fp32 masters and moments, and the counters that every rank has.
class AdamState {
 public:
  /// With fp32 `weights`, those are the masters.
  AdamState(const StepContext& context, const ParamLayout& layout, TensorView weights,
            const StepOptions& options);

  /// How many elements' state a rank holds.
  static Index held_count(const ParamLayout& layout, const StepOptions& options) {
    return options.sharded ? layout.size() / layout.ranks() : layout.size();
  }

  /// The elements of a bucket whose state this rank holds.
  Range held(Index bucket) const;
  bool holds(int rank, const Piece& piece) const { return !sharded_ || rank == piece.owner; }
  /// The state of `elements`, which lie within one held range.
  TensorView view(Quantity quantity, Range elements) const;

  /// Takes the parts of a whole tensor that this rank holds.
  void write(Quantity quantity, ParamId id, std::span<const float> values);
  /// A whole tensor on rank 0, and nothing on the others. Collective.
  std::vector<float> collect(Quantity quantity, ParamId id) const;

  DeviceArray<StepCounters>& counters() { return counters_; }
  const DeviceArray<StepCounters>& counters() const { return counters_; }
  /// By tensor, since a tensor without a gradient does not advance.
  DeviceArray<std::uint64_t>& update_counts() { return update_counts_; }
  const DeviceArray<std::uint64_t>& update_counts() const { return update_counts_; }

  Index bytes() const { return m_.bytes() + v_.bytes() + masters_.bytes(); }

 private:
  StepContext context_;
  const ParamLayout& layout_;
  bool sharded_;
  TensorView weights_;
  Buffer m_;
  Buffer v_;
  Buffer masters_;
  DeviceArray<StepCounters> counters_;
  DeviceArray<std::uint64_t> update_counts_;
};

}  // namespace lockstep
