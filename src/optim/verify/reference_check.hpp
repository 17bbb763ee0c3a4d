#pragma once

#include <memory>

#include "optim/gradient_reducer.hpp"
#include "optim/group_table.hpp"
#include "optim/store/state_view.hpp"

namespace lockstep {

class OrderedReference;

/// Has rank 0 work a step out again, in fp64, from each rank's gradients before reduction. Data
/// reaches it piece by piece through the HostGroup, never through the communicator under test.
class ReferenceCheck {
 public:
  /// What it reads.
  struct Subject {
    const ParamLayout& layout;
    const Options& options;
    const GroupTable& groups;
    const Storage& storage;
    const GradientReducer& reducer;
    const StepLedger& ledger;
    const StateView& state;
  };

  ReferenceCheck(const StepContext& context, const Subject& subject);
  ~ReferenceCheck();

  /// The host memory that a rank needs during a checked step, and only then.
  static Index snapshot_bytes(const ParamLayout& layout, const Options& options);

  /// Whether the coming step, counted from 1, is to be checked. A skipped one leaves the check due.
  bool is_due(Index step) const;
  /// With Reduction::ordered, before each round is exchanged.
  void add_round();
  /// Before the step, and before any other reduction.
  void take_snapshot(const StepOptions& step);
  /// After the all-gather. Collective: on a mismatch all ranks throw, naming the quantity, the
  /// tensor, the element and the rank.
  void verify(Index step, const StepResult& result);
  void force_next_check() { is_forced_ = true; }

  Index passed() const { return passed_; }

 private:
  class Audit;

  StepContext context_;
  Subject subject_;
  std::unique_ptr<OrderedReference> ordered_;
  std::unique_ptr<Audit> audit_;
  Index period_;
  Index passed_ = 0;
  bool is_forced_ = true;
};

}  // namespace lockstep
