#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "optim/verify/reference_check.hpp"

namespace lockstep {

/// All that goes into a step, copied to the host before any of it is reduced or changed.
class StepSnapshot {
 public:
  /// This rank's data for a piece. The state is given only where the rank holds it, and the
  /// gradient only if the reduction is not ordered.
  struct Part {
    Piece piece;
    TensorView gradient{};
    /// As state_of() lists it.
    std::vector<TensorView> state{};
  };

  /// What one rank asked of the step.
  struct Request {
    LossTally tally;
    bool has_count;
    /// Or 0.
    double gradient_scale;
    bool skip;
  };

  /// Collective.
  StepSnapshot(const StepContext& context, const ReferenceCheck::Subject& subject,
               const StepOptions& step);

  static Index bytes(const ParamLayout& layout, const Options& options);

  /// Of all tensors that are not frozen.
  std::vector<Part> parts;
  StepCounters counters;
  std::vector<std::uint64_t> update_counts;
  // By rank.
  std::vector<Request> requests;
  /// By tensor, 'y' where there is a gradient.
  std::vector<std::string> has_gradient;

 private:
  Buffer memory_;
};

}  // namespace lockstep
