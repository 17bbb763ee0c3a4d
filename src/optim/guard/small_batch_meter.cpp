#include "optim/guard/small_batch_meter.hpp"

#include <algorithm>
#include <utility>

namespace lockstep {

SmallBatchMeter::SmallBatchMeter(const Storage& storage, StepLedger& ledger, Index tallies)
    : storage_(storage), context_(storage.context()), ledger_(ledger), tallies_(tallies) {
  Index most_blocks = 0;
  Index parts = 0;
  for (const Index bucket : context_.layout.trained_buckets()) {
    const Index blocks = context_.layout.blocks_in(context_.layout.bucket(bucket)).size();
    most_blocks = std::max(most_blocks, blocks);
    parts += ceil_div(blocks, kFoldWidth);
  }
  block_stats_ = context_.allocate(bytes_of<BlockStats>(most_blocks));
  parts_ = context_.allocate(bytes_of<BlockStats>(parts));
}

void SmallBatchMeter::measure(Index bucket) {
  const ParamLayout& layout = context_.layout;
  const Range whole = layout.bucket(bucket);
  auto* const stats = block_stats_.as<BlockStats>();
  Index count = 0;
  const auto analyse = [&](const Blocks& blocks, const BlockArray& gradients) {
    context_.ops.analyse({blocks, gradients, stats + count}, context_.stream);
    count += blocks.count;
  };
  if (layout.format_at(whole.begin).gradients != Owner::optimizer) {
    analyse(context_.blocks(whole), storage_.of_bucket(bucket).gradients->array().blocks(whole));
  } else {
    // Tensor by tensor, since a rank has no table of the blocks that others own.
    for (const ParamId id : layout.tensors_in(whole)) {
      const Range part = intersect(whole, layout.elements_of(id));
      if (!part.empty())
        analyse(Blocks::of_array(part.size()), block_array(storage_.gradients(id, part), 0));
    }
  }
  if (count == 0) return;
  context_.ops.fold({stats, count, parts_.as<BlockStats>() + part_count_}, context_.stream);
  part_count_ += ceil_div(count, kFoldWidth);
}

void SmallBatchMeter::end_batch() {
  context_.ops.add_small_batch(
      {parts_.as<BlockStats>(), std::exchange(part_count_, 0), ledger_.tallies(), tallies_,
       ledger_.small_batches() + context_.world.rank()},
      context_.stream);
}

}  // namespace lockstep
