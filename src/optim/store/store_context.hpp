#pragma once

#include <vector>

#include "core/device_array.hpp"
#include "optim/layout/param_layout.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// What the stores of all segments work with.
class StoreContext : public StepContext {
 public:
  StoreContext(const StepContext& context, const ParamLayout& planned, int zero_stage);

  Range own_shard(Index bucket) const {
    return layout.shard(bucket, layout.owner_for(world.rank()));
  }
  /// The elements of a bucket that this rank updates.
  Range held(Index bucket) const { return stage > 0 ? own_shard(bucket) : layout.bucket(bucket); }
  /// How many those are in a segment.
  Index held_size(const Segment& segment) const {
    return segment.elements.size() / (stage > 0 ? layout.ranks() : 1);
  }
  /// Of held elements, or of any in a segment with some of the caller's memory.
  Blocks blocks(Range elements) const;

  // Both are collective, and give zeros.
  Buffer allocate(Index bytes) const;
  Buffer allocate_for_collectives(Index bytes) const;

  const ParamLayout& layout;
  int stage;
  /// Room for one bucket of the caller's memory on its way between ranks.
  Buffer staging;
  /// Room for every rank's term of this rank's shard of one bucket.
  Buffer terms;

 private:
  std::vector<Block> list_blocks();

  /// By bucket, what turns a block's number in the layout into its place in the table.
  std::vector<Index> table_shifts_;
  DeviceArray<Block> table_;
};

}  // namespace lockstep
