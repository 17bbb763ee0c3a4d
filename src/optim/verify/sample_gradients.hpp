#pragma once

#include <vector>

#include "optim/verify/reference_check.hpp"
#include "optim/verify/reference_math.hpp"
#include "optim/verify/sample_sender.hpp"

namespace lockstep {

/// A copy on the host of one value for each element of some pieces.
class SampleCopy {
 public:
  SampleCopy(const std::vector<Piece>& pieces, Stream& stream);

  /// Waits for the stream. A view that is not given stands for zeros.
  void take(std::size_t piece, TensorView from);
  TensorView operator[](std::size_t piece) const { return views_[piece]; }
  /// Where a piece starts when all are put end to end.
  Index offset_of(std::size_t piece) const { return offsets_[piece]; }
  Index size() const { return offsets_.back(); }

 private:
  Stream& stream_;
  std::vector<Index> offsets_{0};
  std::vector<TensorView> views_;
  Buffer memory_;
};

/// What the sample's gradients must add up to. Each rank copies its own before they are reduced,
/// and after each round rank 0 adds them to its sums.
class SampleGradients {
 public:
  SampleGradients(const StepContext& context, const ReferenceCheck::Subject& subject,
                  const std::vector<Piece>& pieces);

  void copy(Index bucket);
  /// Collective.
  void add_round(Index terms, SampleSender& sender);
  /// On rank 0, for an element of a piece that was found to be `actual`.
  reference::Expected expected(std::size_t piece, Index element, double actual) const;

 private:
  const ReferenceCheck::Subject& subject_;
  const std::vector<Piece>& pieces_;
  SampleCopy own_;
  bool is_ordered_;
  Index terms_;
  Index roundings_;
  std::vector<reference::RankSum> sums_;
};

}  // namespace lockstep
