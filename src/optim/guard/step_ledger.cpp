#include "optim/guard/step_ledger.hpp"

namespace lockstep {

StepLedger::StepLedger(const StepContext& context, const ParamLayout& layout,
                       const Options& options)
    : context_(context),
      is_by_block_(options.reduction == Reduction::ordered),
      is_in_first_group_(context.world.rank() < layout.ranks()),
      stats_count_(is_by_block_ ? layout.trained_block_count() : layout.ranks()),
      tallies_at_(bytes_of<BlockStats>(stats_count_)),
      ranks_at_(tallies_at_ + bytes_of<LossTally>(options.tallies)),
      small_batches_at_(ranks_at_ + bytes_of<RankEntry>(layout.all_ranks())),
      absences_at_(small_batches_at_ +
                   bytes_of<SmallBatchSums>(options.noise_scale ? layout.all_ranks() : 0)),
      squares_at_(absences_at_ + bytes_of<double>(layout.tensor_count())),
      entries_(context.communicator.allocate(
          round_up(squares_at_ + bytes_of<double>(layout.tensor_count()),
                   bytes_of<double>(layout.all_ranks())))),
      first_stats_(layout.bucket_count()) {
  Index own_blocks = 0;
  for (const Index bucket : layout.trained_buckets()) {
    const Range blocks =
        layout.blocks_in(layout.shard(bucket, layout.owner_for(context.world.rank())));
    first_stats_[bucket] = is_by_block_ ? blocks.begin : own_blocks;
    own_blocks += blocks.size();
  }
  context.world.run_and_sync_errors([&] {
    if (!is_by_block_) unshared_stats_ = context.device.allocate(bytes_of<BlockStats>(own_blocks));
    folds_ = context.device.allocate(
        bytes_of<BlockStats>(2 * ceil_div(own_blocks + stats_count_, kFoldWidth)));
  });
  own_stats_ = is_by_block_ ? at<BlockStats>(0) : unshared_stats_.as<BlockStats>();
  context.world.run_and_sync_errors([&] { find_tensors(layout); });
  clear();
  context.stream.synchronize();
}

void StepLedger::find_tensors(const ParamLayout& layout) {
  const int owner = layout.owner_for(context_.world.rank());
  std::vector<Range> runs;
  std::vector<Index> first_runs{0};
  for (ParamId id = 0; id < layout.tensor_count(); ++id) {
    const Range blocks = layout.tensors()[id].format.frozen() ? Range{} : layout.blocks_of(id);
    const Range buckets = is_by_block_ || blocks.empty() ? Range{} : layout.buckets_of(id);
    if (is_by_block_) runs.push_back(blocks);
    for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) {
      const Range shard = layout.blocks_in(layout.shard(bucket, owner));
      const Range own = intersect(blocks, shard);
      const Index shift = first_stats_[bucket] - shard.begin;
      if (!own.empty()) runs.push_back({own.begin + shift, own.end + shift});
    }
    first_runs.push_back(std::ssize(runs));
  }
  by_tensor_ = {own_stats_, runs_.emplace(context_.device, context_.stream, runs).data(),
                first_runs_.emplace(context_.device, context_.stream, first_runs).data(),
                layout.tensor_count(), tensor_squares()};
}

void StepLedger::enter(const RankEntry& entry, const double* groups_fingerprint) {
  RankEntry* own = rank_entries() + context_.world.rank();
  context_.ops.store({entry, own}, context_.stream);
  context_.stream.copy(&own->groups_fingerprint, groups_fingerprint, sizeof(double));
}

std::span<const BlockStats> StepLedger::fold(std::span<const BlockStats> stats, Stream& stream) {
  for (auto* level = folds_.as<BlockStats>(); std::ssize(stats) > kFoldWidth;
       level += stats.size()) {
    context_.ops.fold({stats.data(), std::ssize(stats), level}, stream);
    stats = {level, static_cast<std::size_t>(ceil_div(std::ssize(stats), kFoldWidth))};
  }
  return stats;
}

void StepLedger::sum_over_ranks(Stream& stream) {
  if (unshared_stats_.bytes() > 0 && is_in_first_group_) {
    const auto own = fold({own_stats_, unshared_stats_.bytes() / sizeof(BlockStats)}, stream);
    context_.ops.fold({own.data(), std::ssize(own), at<BlockStats>(0) + context_.world.rank()},
                      stream);
    context_.ops.sum_by_tensor(by_tensor_, stream);
  }
  context_.communicator.all_reduce(entries_.view(DType::fp64), stream);
  if (is_by_block_) context_.ops.sum_by_tensor(by_tensor_, stream);
}

}  // namespace lockstep
