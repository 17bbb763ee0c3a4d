#pragma once

#include <cstdint>
#include <memory>

#include "lockstep/options.hpp"
#include "optim/group_table.hpp"
#include "optim/guard/result_ring.hpp"
#include "optim/guard/step_counts.hpp"
#include "optim/guard/step_ledger.hpp"

namespace lockstep {

/// Turns the gradient's statistics into the decision of all ranks: whether to skip, and the factors
/// that unscale and clip. It decides on the device, and knows no update rule.
class StepGuard {
 public:
  StepGuard(const StepContext& context, const ParamLayout& layout, const GroupTable& groups);

  StepLedger& ledger() { return ledger_; }
  const StepLedger& ledger() const { return ledger_; }
  StepCounts& counts() { return counts_; }
  const StepCounts& counts() const { return counts_; }

  /// Adds this rank's requests to the ledger, before that is summed.
  void enter(const StepOptions& step);
  /// After it is summed, for a gradient of so many `terms`. Leaves the ledger clear.
  void decide(const StepOptions& step, Index terms);
  /// Where each decision appears for the update rules.
  UpdatePlan update_plan() const;

  /// Queues the last decision's way to the host, and returns its ticket in results().
  Index publish() { return results_->push(result_.as<StepResult>(), context_.stream); }
  const std::shared_ptr<ResultRing>& results() const { return results_; }

 private:
  StepContext context_;
  const GroupTable& groups_;
  double largest_gradient_;
  StepLedger ledger_;
  StepCounts counts_;
  DeviceArray<TensorOptions> tensors_;
  DeviceArray<std::uint64_t> update_numbers_;
  DeviceArray<StepFactors> factors_;
  std::shared_ptr<ResultRing> results_;
  /// As a slot of those.
  Buffer result_;
};

}  // namespace lockstep
