#pragma once

#include <vector>

#include "optim/guard/step_ledger.hpp"
#include "optim/store/storage.hpp"

namespace lockstep {

/// Takes the norm of each gradient that this rank hands to a reduction, for the noise scale. All is
/// in the compute stream's order.
class SmallBatchMeter {
 public:
  /// Collective.
  SmallBatchMeter(const Storage& storage, StepLedger& ledger, Index tallies);

  /// Just before the bucket is reduced, which may overwrite it.
  void measure(Index bucket);
  /// After all buckets.
  void end_batch();

 private:
  const Storage& storage_;
  const StoreContext& context_;
  StepLedger& ledger_;
  Index tallies_;
  /// Of one bucket's blocks.
  Buffer block_stats_;
  /// Those folded, for all buckets so far.
  Buffer parts_;
  Index part_count_ = 0;
};

}  // namespace lockstep
