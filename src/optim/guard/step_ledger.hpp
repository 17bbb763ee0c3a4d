#pragma once

#include "optim/layout/param_layout.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// All that the ranks must agree on in a step, as one fp64 array that a single all-reduce sums.
/// It starts as zeros, and each block, micro-batch and rank has one rank that writes its entry. So
/// the sum is exact, under any algorithm.
class StepLedger {
 public:
  StepLedger(const StepContext& context, const ParamLayout& layout, Index tallies)
      : context_(context),
        tallies_at_(bytes_of<BlockStats>(layout.trained_block_count())),
        ranks_at_(tallies_at_ + bytes_of<LossTally>(tallies)),
        absences_at_(ranks_at_ + bytes_of<RankEntry>(layout.ranks())),
        entries_(context.communicator.allocate(
            round_up(absences_at_ + bytes_of<double>(layout.tensor_count()),
                     bytes_of<double>(layout.ranks())))) {
    clear();
    context.stream.synchronize();
  }

  TensorView view() const { return entries_.view(DType::fp64); }
  BlockStats* block_stats() const { return at<BlockStats>(0); }
  LossTally* tallies() const { return at<LossTally>(tallies_at_); }
  RankEntry* rank_entries() const { return at<RankEntry>(ranks_at_); }
  double* ranks_without_gradient() const { return at<double>(absences_at_); }

  /// The groups' fingerprint is read on the device, so that a replayed graph sees it change.
  void enter(const RankEntry& entry, const double* groups_fingerprint) {
    RankEntry* own = rank_entries() + context_.world.rank();
    context_.ops.store({entry, own}, context_.stream);
    context_.stream.copy(&own->groups_fingerprint, groups_fingerprint, sizeof(double));
  }
  void note_no_gradient(ParamId id) {
    context_.ops.store({1.0, ranks_without_gradient() + id}, context_.stream);
  }

  void clear() { context_.stream.zero(entries_.data(), entries_.bytes()); }

 private:
  template <class Doubles>
  Doubles* at(Index offset) const {
    return reinterpret_cast<Doubles*>(entries_.as<std::byte>() + offset);
  }

  StepContext context_;
  Index tallies_at_;
  Index ranks_at_;
  Index absences_at_;
  Buffer entries_;
};

}  // namespace lockstep
