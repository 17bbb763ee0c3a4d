#pragma once

#include "core/device_array.hpp"
#include "optim/options.hpp"
#include "optim/param_layout.hpp"

namespace lockstep {

/// All that the ranks must agree on in a step, as one fp64 array that a single all-reduce sums.
/// It starts as zeros, and each block and each micro-batch has one rank that writes its entry. So
/// the sum is exact, under any algorithm.
class StepLedger {
 public:
  StepLedger(const StepContext& context, const ParamLayout& layout, Index micro_batches)
      : stream_(context.stream),
        tallies_at_(2 * (layout.size() / kBlockSize)),
        absences_at_(tallies_at_ + 2 * micro_batches),
        entries_(context.communicator.allocate(
            bytes_of<double>(round_up(absences_at_ + layout.tensor_count(), layout.ranks())))),
        one_(context.device, context.stream, {1.0}) {
    clear();
    stream_.synchronize();
  }

  TensorView view() const { return entries_.view(DType::fp64); }
  BlockStats* block_stats() const { return entries_.as<BlockStats>(); }
  LossTally* tallies() const { return static_cast<LossTally*>(view().address_of(tallies_at_)); }
  double* ranks_without_gradient() const { return entries_.as<double>() + absences_at_; }

  void note_no_gradient(ParamId id) {
    stream_.copy(ranks_without_gradient() + id, one_.data(), sizeof(double));
  }

  void clear() { stream_.zero(entries_.data(), entries_.bytes()); }

 private:
  static_assert(sizeof(BlockStats) == 2 * sizeof(double) &&
                sizeof(LossTally) == 2 * sizeof(double));

  Stream& stream_;
  Index tallies_at_;
  Index absences_at_;
  Buffer entries_;
  DeviceArray<double> one_;
};

}  // namespace lockstep
