#pragma once

#include <vector>

#include "optim/layout/param_layout.hpp"

namespace lockstep {

/// Matrices of one shape that one rank orthogonalizes together. Which those are follows from the
/// model alone, since a GPU's bits may depend on the size of a batch.
struct MuonBatch {
  std::vector<ParamId> tensors;
  Index rows = 0;
  Index cols = 0;
  /// A rank of the job.
  int owner = 0;
  /// Where it lies among its owner's matrices of the wave.
  Index offset = 0;

  Index count() const { return std::ssize(tensors); }
  Index size() const { return count() * rows * cols; }
  Index gram_edge() const { return rows < cols ? rows : cols; }
  double cost() const;
};

/// Which rank orthogonalizes which matrix, and when. It is the same on all ranks.
///
/// The dearest batch goes first, to the rank that has the least work so far. Matrices travel in
/// waves, which bounds the memory, and lets one wave be computed while its neighbours are on their
/// way.
class MuonPlan {
 public:
  /// Elements at which a batch, or a rank's slice of a matrix, may start.
  static constexpr Index kAlignment = 128;

  MuonPlan(const ParamLayout& layout, const UpdateRule& rule, int zero_stage);

  const std::vector<std::vector<MuonBatch>>& waves() const { return waves_; }
  /// How many neighbouring ranks hold one copy of the state between them.
  int group_size() const { return group_size_; }
  /// A matrix, cut where its holder changes. Piece::owner is that one's place in its group.
  std::vector<Piece> slices_of(ParamId id) const;
  std::vector<Piece> slices_of(ParamId id, int place) const;

  // Elements, of which no rank needs more.

  /// Of its own batches in one wave.
  Index most_matrices() const { return most_matrices_; }
  /// Of its slices of the other ranks' batches in one wave.
  Index most_slices() const { return most_slices_; }
  Index largest_batch() const { return largest_batch_; }
  Index largest_grams() const { return largest_grams_; }
  /// How many waves are under way at once: one arrives, one is computed and one leaves.
  Index waves_in_flight() const;

 private:
  void deal(std::vector<MuonBatch> batches);
  void measure(const std::vector<MuonBatch>& wave);

  const ParamLayout& layout_;
  int group_size_;
  std::vector<std::vector<MuonBatch>> waves_;
  Index most_matrices_ = 0;
  Index most_slices_ = 0;
  Index largest_batch_ = 0;
  Index largest_grams_ = 0;
};

}  // namespace lockstep
