#pragma once

#include <memory>
#include <vector>

#include "optim/collective_schedule.hpp"
#include "optim/group_table.hpp"
#include "optim/guard/step_guard.hpp"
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
  const std::shared_ptr<ResultRing>& results() const { return guard_.results(); }

  void finish_gradient(ParamId id);
  void lend_gradient(ParamId id, void* address);
  std::vector<ParamId> reclaim_gradients();
  void no_gradient(ParamId id);
  /// Before it is written. Throws UsageError if it has been finished.
  void acquire_gradient(ParamId id);
  bool has_claimed_gradient(ParamId id) const { return reducer_.is_asked_for(id); }
  void end_micro_batch();
  void end_inference();
  void begin_audit();
  std::vector<int> end_audit();
  void zero_gradients();
  LossTally* tally(Index index) const;
  TensorView weights(ParamId id) const {
    return shaped(id, storage_.weights(id, layout_.elements_of(id)));
  }
  TensorView gradients(ParamId id) const {
    return shaped(id, storage_.gradients(id, layout_.elements_of(id)));
  }
  void acquire_weight(ParamId id);
  void release_weight(ParamId id) { schedule_.release_weight(id); }

  /// Once the compute stream has all weights.
  const StateView& settled_state();

  // These are collective. The first three throw unless it is between steps.
  const StateView& state_to_load();
  const StateView& state_to_read();
  /// Also compares the ranks' copies.
  const StateView& state_to_save();
  /// Once each rank has loaded what it holds of state and weights, and rank 0 the frozen ones.
  void share_loaded_weights();
  /// The same, and takes up the counts that were loaded.
  void resume();
  void broadcast_weights();
  void compare_replicas();

  const StepCounts& counts() const { return guard_.counts(); }
  GroupTable& groups() { return groups_; }

  const StepContext& context() const { return context_; }
  const Options& options() const { return options_; }
  const ParamLayout& layout() const { return layout_; }
  const Storage& storage() const { return storage_; }
  Index reference_checks() const { return check_.passed(); }

 private:
  Index current_step() const { return steps_ + 1; }
  bool is_check_due() const { return check_.is_due(current_step()); }
  void launch_ready();
  bool is_comparison_due() const;
  TensorView shaped(ParamId id, TensorView flat) const {
    return matrix_view(flat.data, flat.dtype, layout_.tensors()[id].shape);
  }
  void require_between_steps() const;
  void require_no_audit() const;
  void end_round();
  void require_micro_batches_ended() const;
  void end_remaining_rounds();
  void reduce_and_decide(const StepOptions& step);
  void update_and_all_gather();
  void update(Range held);

  StepContext context_;
  Options options_;
  ParamLayout layout_;
  /// Null if there is nothing to overlap, or the job allows no thread for it.
  std::unique_ptr<Stream> side_stream_;
  Stream& comm_stream_;

  GroupTable groups_;
  Storage storage_;
  StepGuard guard_;
  /// In the order of ParamLayout::rules().
  std::vector<std::unique_ptr<Updater>> updaters_;
  /// By trained segment, one of those.
  std::vector<Updater*> updater_of_;
  GradientReducer reducer_;
  CollectiveSchedule schedule_;
  WeightAllGather all_gather_;
  StateView state_;
  ReferenceCheck check_;
  GradientAudit audit_{storage_};
  /// Skipped ones too.
  Index steps_ = 0;
  bool was_captured_ = false;

  StreamGuard comm_guard_{comm_stream_};
  StreamGuard stream_guard_{context_.stream};
};

}  // namespace lockstep
