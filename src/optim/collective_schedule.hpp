#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "optim/gradient_reducer.hpp"

namespace lockstep {

/// The collectives of one round, in an order that follows from the layout alone. Every rank goes
/// through all of them, sooner or later, whatever its model does and even if it has no micro-batch.
/// So the ranks cannot deadlock.
///
/// Up to ZeRO-2 they are the buckets' reductions, last to first. ZeRO-3 adds the units'
/// all-gathers. With four units in a pool of two, that is: G0 G1 G2 G3, R3 G1 R2 G0 R1 R0.
class CollectiveSchedule {
 public:
  CollectiveSchedule(const Storage& storage, Stream& comm_stream, GradientReducer& reducer);

  /// Launches what can go now. That overlaps reductions with backward, and prefetches the next
  /// unit.
  void launch_ready();
  void finish_round();
  /// Only the all-gathers of a forward pass.
  void finish_inference();
  bool has_begun() const { return next_ > 0; }

  // These three do nothing for a tensor that is not in a pool.

  /// Launches all that must come first, and makes the compute stream wait for the unit.
  void acquire_weight(ParamId id);
  void release_weight(ParamId id);
  void acquire_gradient(ParamId id);

  /// Between rounds, on all ranks alike: all-gathers a unit outside the order.
  void fetch(Index bucket);
  /// Likewise, when the shards have changed.
  void empty_pools();
  void require_no_lease() const;

 private:
  struct Entry {
    enum class Kind : bool { all_gather, reduce } kind;
    Index bucket;
    /// The visit from which on an all-gather may take its slot.
    Index visit = 0;
  };

  /// A bucket's places among the entries, or -1.
  struct Places {
    Index forward_gather = -1;
    Index backward_gather = -1;
    /// The reduction of the unit that has its gradients' slot before it.
    Index slot_freed = -1;
  };

  void add_gathers(const Unit& unit, Index visit, Index Places::* place);
  void plan_units();
  /// Units are visited in turn, and then in reverse. The last one's two visits are one.
  Index backward_visit(Index turn) const { return 2 * (turns_ - 1) - turn; }
  /// Moves on to the bucket's unit, and returns the entry that brings it.
  Index visit(Index bucket, ParamId id);
  bool is_ready(const Entry& entry) const;
  void launch_through(Index place);
  void launch(const Entry& entry);
  void all_gather(Index bucket);
  void rewind();
  ShardedWeights* weights_of(Index bucket) const {
    return storage_.of_bucket(bucket).sharded_weights;
  }

  const Storage& storage_;
  const StoreContext& context_;
  const ParamLayout& layout_;
  Stream& comm_stream_;
  GradientReducer& reducer_;
  std::unique_ptr<Event> computed_;
  std::vector<Entry> entries_;
  Index forward_entries_ = 0;
  Index turns_ = 0;
  // By bucket.
  std::vector<Places> places_;
  std::vector<Index> leases_;

  Index next_ = 0;
  /// Or -1 before the first.
  Index visit_ = -1;
};

}  // namespace lockstep
