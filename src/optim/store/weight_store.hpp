#pragma once

#include <memory>

#include "optim/store/element_array.hpp"

namespace lockstep {

/// Where a segment's weights lie, and how they travel between ranks.
class WeightStore : public Interface {
 public:
  virtual const ElementArray& array() const = 0;
  /// Whether all ranks have one and the same copy.
  virtual bool is_shared() const { return false; }

  /// Gives every rank each owner's shard of the bucket.
  virtual void all_gather(Index bucket, Stream& stream) = 0;
  /// Gives every rank all of rank 0's.
  virtual void broadcast(Index bucket, Stream& stream) = 0;
};

/// Collective. With `share`, the ranks share one copy where the transport has such memory.
std::unique_ptr<WeightStore> make_weight_store(const StoreContext& context, const Segment& segment,
                                               bool share);

}  // namespace lockstep
