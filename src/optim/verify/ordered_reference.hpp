#pragma once

#include <span>
#include <vector>

#include "optim/gradient_reducer.hpp"

namespace lockstep {

/// What Reduction::ordered must come to, to the bit: rank 0 adds up each round's gradients again
/// before they are exchanged.
class OrderedReference {
 public:
  OrderedReference(const StepContext& context, const ParamLayout& layout);

  /// Of host memory, on rank 0.
  static Index bytes(const ParamLayout& layout);

  /// Collective.
  void add_round(const Storage& storage, const GradientReducer& reducer);
  /// Empty on any rank but 0.
  std::span<const float> sums(const Piece& piece) const;

 private:
  StepContext context_;
  const ParamLayout& layout_;
  /// By position.
  std::vector<float> sums_;
};

}  // namespace lockstep
