#pragma once

#include <optional>
#include <vector>

#include "core/device_array.hpp"
#include "lockstep/options.hpp"
#include "optim/layout/param_layout.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// All that the ranks must agree on in a step, as one fp64 array that a single all-reduce sums.
/// It starts as zeros, and each entry has one rank that writes it. So the sum is exact, under any
/// algorithm. Only the tensors' squares, which decide nothing, have several.
///
/// Of the gradient, each rank enters one BlockStats. Only Reduction::ordered enters each block's,
/// since its norm may not depend on who owns what.
class StepLedger {
 public:
  StepLedger(const StepContext& context, const ParamLayout& layout, const Options& options);

  /// Where this rank puts the statistics of the blocks of its shard.
  BlockStats* stats_of(Index bucket) const { return own_stats_ + first_stats_[bucket]; }
  LossTally* tallies() const { return at<LossTally>(tallies_at_); }
  RankEntry* rank_entries() const { return at<RankEntry>(ranks_at_); }
  /// By rank, with Options::noise_scale; or null.
  SmallBatchSums* small_batches() const {
    return absences_at_ > small_batches_at_ ? at<SmallBatchSums>(small_batches_at_) : nullptr;
  }
  double* ranks_without_gradient() const { return at<double>(absences_at_); }
  double* tensor_squares() const { return at<double>(squares_at_); }

  /// The groups' fingerprint is read on the device, so that a replayed graph sees it change.
  void enter(const RankEntry& entry, const double* groups_fingerprint);
  void note_no_gradient(ParamId id) {
    context_.ops.store({1.0, ranks_without_gradient() + id}, context_.stream);
  }

  /// Collective, once all shards have been measured.
  void sum_over_ranks(Stream& stream);
  /// After that: of the whole gradient, in at most kFoldWidth parts.
  std::span<const BlockStats> gradient_stats(Stream& stream) {
    return fold({at<BlockStats>(0), static_cast<std::size_t>(stats_count_)}, stream);
  }
  void clear() { context_.stream.zero(entries_.data(), entries_.bytes()); }

 private:
  template <class Doubles>
  Doubles* at(Index offset) const {
    return reinterpret_cast<Doubles*>(entries_.as<std::byte>() + offset);
  }
  std::span<const BlockStats> fold(std::span<const BlockStats> stats, Stream& stream);

  void find_tensors(const ParamLayout& layout);

  StepContext context_;
  bool is_by_block_;
  /// The other groups hold the same sums, which must count once.
  bool is_in_first_group_;
  Index stats_count_;
  Index tallies_at_;
  Index ranks_at_;
  Index small_batches_at_;
  Index absences_at_;
  Index squares_at_;
  Buffer entries_;
  /// By bucket.
  std::vector<Index> first_stats_;
  Buffer unshared_stats_;
  BlockStats* own_stats_ = nullptr;
  /// The levels of the tree, end to end.
  Buffer folds_;
  // As in TensorSquaresArgs, among `own_stats_`.
  std::optional<DeviceArray<Range>> runs_;
  std::optional<DeviceArray<Index>> first_runs_;
  TensorSquaresArgs by_tensor_{};
};

}  // namespace lockstep
