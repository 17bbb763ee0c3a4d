#pragma once

#include <memory>

#include "optim/store/element_array.hpp"

namespace lockstep {

/// Where a segment's weights lie, and how they travel between ranks.
class WeightStore : public Interface {
 public:
  /// What an update writes.
  virtual const ElementArray& array() const = 0;
  /// Whether all ranks have one and the same copy.
  virtual bool is_shared() const { return false; }

  /// Gives every rank each owner's shard of the bucket.
  virtual void all_gather(Index bucket, Stream& stream) = 0;
  /// Gives every rank all of rank 0's.
  virtual void broadcast(Index bucket, Stream& stream) = 0;
};

/// ZeRO-3. A rank keeps only its shards, and those as masters where there are any. They are rounded
/// as a unit is all-gathered into the pool, which is when the CollectiveSchedule says so.
class ShardedWeights final : public WeightStore {
 public:
  /// Collective.
  ShardedWeights(const StoreContext& context, const Segment& segment);

  const ElementArray& array() const override { return shards_; }
  const PooledArray& pool() const { return pool_; }
  /// The bucket that is in that one's place in the pool, or -1.
  Index occupant_for(Index bucket) { return pool_.slot_of(bucket).occupant; }

  void all_gather(Index bucket, Stream& stream) override;
  /// Each shard has one copy in a group.
  void broadcast(Index /*bucket*/, Stream& /*stream*/) override {}
  /// Makes the compute stream wait for the bucket's all-gather.
  void await(Index bucket);
  /// The shards have changed.
  void empty_pool();

 private:
  const StoreContext& context_;
  FlatArray shards_;
  PooledArray pool_;
  Index awaited_ = -1;
};

inline bool has_sharded_weights(const Format& format, int stage) {
  return stage == 3 && format.weights == Owner::optimizer;
}
inline DType master_dtype(const Format& format) {
  return format.master ? DType::fp32 : format.weight_dtype;
}

/// Collective. With `share`, the ranks share one copy where the transport has such memory.
std::unique_ptr<WeightStore> make_weight_store(const StoreContext& context, const Segment& segment,
                                               bool share);

}  // namespace lockstep
