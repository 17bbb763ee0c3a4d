#pragma once

#include <cstdint>
#include <vector>

#include "optim/verify/reference_check.hpp"

namespace lockstep {

/// The counters, the requests and the sample's state, copied to the host before the step changes
/// them.
class StepSnapshot {
 public:
  /// What one rank asked of the step.
  struct Request {
    LossTally tally;
    bool has_count;
    /// Or 0.
    double gradient_scale;
    bool skip;
    /// Or -1.
    double max_norm;
  };

  /// Collective.
  StepSnapshot(const StepContext& context, const ReferenceCheck::Subject& subject,
               const std::vector<Piece>& pieces, const StepOptions& step);

  /// By piece, as state_of() lists it. Views are given only where this rank holds the piece.
  std::vector<std::vector<TensorView>> state;
  StepCounters counters;
  std::vector<double> recent_norms;
  std::vector<std::uint64_t> update_counts;
  /// By rank.
  std::vector<Request> requests;
  /// By tensor, 1 where this rank has a gradient.
  std::vector<float> has_gradient;

 private:
  Buffer memory_;
};

}  // namespace lockstep
