#pragma once

#include <memory>

#include "optim/adam_state.hpp"
#include "optim/gradient_reducer.hpp"
#include "optim/group_table.hpp"

namespace lockstep {

class OrderedReference;

/// Has rank 0 work a step out again, in fp64, from each rank's gradients before reduction. Data
/// reaches it piece by piece through the MpiWorld, never through the communicator under test.
class ReferenceCheck {
 public:
  /// What it reads.
  struct Subject {
    const ParamLayout& layout;
    const Options& options;
    const GroupTable& groups;
    const TensorStore& store;
    const GradientReducer& reducer;
    const StepLedger& ledger;
    const AdamState& state;
  };

  ReferenceCheck(const StepContext& context, const Subject& subject);
  ~ReferenceCheck();

  /// The host memory that a rank needs during a checked step, and only then.
  static Index snapshot_bytes(const ParamLayout& layout, const Options& options);

  /// Whether the coming step is to be checked. A skipped one leaves the check due.
  bool is_due() const;
  /// With Reduction::ordered, before each round is exchanged.
  void add_round();
  /// Before the step, and before any other reduction.
  void take_snapshot(const StepOptions& step);
  /// After the gather. Collective: on a mismatch all ranks throw, naming the quantity, the tensor,
  /// the element and the rank.
  void verify(const StepResult& result);
  void count_step() { ++steps_; }
  /// For a step that could not be checked. If that was due, it stays so.
  void count_unchecked_step() {
    owed_ = is_due();
    count_step();
  }

  /// Skipped ones too.
  Index steps() const { return steps_; }
  /// The next one is checked.
  void resume_after(Index steps) {
    steps_ = steps;
    owed_ = true;
  }

  Index passed() const { return passed_; }

 private:
  class Audit;

  StepContext context_;
  Subject subject_;
  std::unique_ptr<OrderedReference> ordered_;
  std::unique_ptr<Audit> audit_;
  Index period_;
  Index steps_ = 0;
  Index passed_ = 0;
  bool owed_ = true;
};

}  // namespace lockstep
