#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "optim/gradient_reducer.hpp"
#include "optim/group_table.hpp"
#include "optim/guard/result_ring.hpp"
#include "optim/store/state_view.hpp"
#include "optim/verify/reference_check.hpp"
#include "optim/weight_all_gather.hpp"

namespace lockstep {

/// What is behind ShardedAdamW, whose header says what each call does. It trusts its tensors, its
/// options, and the numbers that it is asked about.
class StepEngine {
 public:
  /// Collective.
  StepEngine(const StepContext& context, ParamLayout layout, const Options& options);

  /// Returns its ticket in results(). Throws on all ranks if the reference check runs and fails.
  Index step(const StepOptions& step = {});
  void capture_step();
  Index count_replay();
  const std::shared_ptr<ResultRing>& results() const { return results_; }

  void finish_gradient(ParamId id);
  void lend_gradient(ParamId id, void* address);
  void no_gradient(ParamId id) { reducer_.withdraw(id, may_reduce_early()); }
  void require_unfinished(ParamId id) const { reducer_.require_unfinished(id); }
  void end_micro_batch();
  void zero_gradients();
  LossTally* tally(Index index) const;
  /// A whole tensor of weights or gradients.
  TensorView view(Role role, ParamId id) const;
  void await_weight(ParamId id) { gatherer_.await(id); }

  // These four are collective.
  void require_between_steps() const;
  void broadcast_weights();
  void compare_replicas();
  /// Once each rank has written what it holds of state and weights, and rank 0 the frozen ones.
  void resume(const StepCounters& counters, const std::vector<std::uint64_t>& update_counts);

  /// Once the computing stream has all weights.
  AdamState& settled_state();
  const AdamState& state() const { return state_; }
  GroupTable& groups() { return groups_; }

  const StepContext& context() const { return context_; }
  const ParamLayout& layout() const { return layout_; }
  const TensorStore& store() const { return store_; }
  Index reference_checks() const { return check_.passed(); }

 private:
  Index current_step() const { return steps_ + 1; }
  bool is_check_due() const { return check_.is_due(current_step()); }
  bool may_reduce_early() const;
  bool is_comparison_due() const;
  void end_round();
  void require_micro_batches_ended() const;
  void end_remaining_rounds();
  void reduce_and_decide(const StepOptions& step);
  void update_and_gather();
  void update(Range held);

  StepContext context_;
  Options options_;
  ParamLayout layout_;
  /// Null if there is nothing to overlap, or the job allows no thread for it.
  std::unique_ptr<Stream> side_stream_;
  Stream& traffic_;

  GroupTable groups_;
  DeviceArray<TensorRule> rules_;
  DeviceArray<UpdateCoefficients> coefficients_;
  DeviceArray<StepResult> result_;
  std::shared_ptr<ResultRing> results_;
  TensorStore store_;
  StepLedger ledger_;
  GradientReducer reducer_;
  WeightGatherer gatherer_;
  AdamState state_;
  ReferenceCheck check_;
  /// Skipped ones too.
  Index steps_ = 0;
  bool was_captured_ = false;

  StreamGuard traffic_guard_{traffic_};
  StreamGuard stream_guard_{context_.stream};
};

}  // namespace lockstep
