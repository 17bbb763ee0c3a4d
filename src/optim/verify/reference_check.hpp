#pragma once

#include <memory>

#include "optim/collective_schedule.hpp"
#include "optim/group_table.hpp"
#include "optim/store/state_view.hpp"
#include "optim/verify/check_sample.hpp"

namespace lockstep {

/// Has rank 0 work a step out again, in fp64, from each rank's gradients before reduction: the sum
/// and the update on a CheckSample, and the norm and the decision in full. Data reaches it through
/// the HostGroup, never through the communicator under test.
class ReferenceCheck {
 public:
  /// What it reads.
  struct Subject {
    const ParamLayout& layout;
    const Options& options;
    const GroupTable& groups;
    const Storage& storage;
    const GradientReducer& reducer;
    CollectiveSchedule& schedule;
    const StepLedger& ledger;
    const StateView& state;
    /// In the order of ParamLayout::rules().
    const std::vector<std::unique_ptr<Updater>>& updaters;
  };

  ReferenceCheck(const StepContext& context, const Subject& subject);
  ~ReferenceCheck();

  /// The host memory that rank 0 needs during a checked step, and only then.
  static Index snapshot_bytes(const ParamLayout& layout, const Options& options);

  /// Whether the coming step, counted from 1, is to be checked. A skipped one leaves the check due.
  bool is_due(Index step) const;
  /// Just before a bucket is reduced. It is not collective.
  void copy_gradients(Index step, Index bucket);
  /// With has_rounds(), after each round.
  void add_round(Index step, Index terms);
  /// Before the decision.
  void take_snapshot(Index step, const StepOptions& options);
  /// After the all-gather. Collective: on a mismatch all ranks throw, naming the quantity, the
  /// tensor, the element and the rank.
  void verify(Index step, const StepResult& result);
  void force_next_check() { is_forced_ = true; }

  Index passed() const { return passed_; }

 private:
  class Audit;

  Audit& audit_of(Index step);

  StepContext context_;
  Subject subject_;
  CheckSample sample_;
  std::unique_ptr<Audit> audit_;
  Index period_;
  Index passed_ = 0;
  bool is_forced_ = true;
};

}  // namespace lockstep
