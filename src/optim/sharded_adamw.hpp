#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/device_array.hpp"
#include "core/parameters.hpp"
#include "optim/adam_state.hpp"
#include "optim/gradient_reducer.hpp"
#include "optim/options.hpp"
#include "optim/param_layout.hpp"
#include "optim/reference_check.hpp"
#include "optim/step_ledger.hpp"
#include "optim/step_report.hpp"
#include "optim/weight_store.hpp"

namespace lockstep {

enum class MicroBatch : bool { more_follow, last };

/// Data-parallel AdamW: reduce, check, clip, update, gather. To a model it is just Parameters.
///
///     for (each micro-batch of this rank, of which there may be none) {
///       optimizer.begin_micro_batch(is_last ? MicroBatch::last : MicroBatch::more_follow);
///       ...forward and backward, with the loss multiplied by *optimizer.loss_scale()...
///     }
///     StepReport report = optimizer.step();
///
/// The constructor, load_weights() and step() are collective.
class ShardedAdamW final : public Parameters {
 public:
  ShardedAdamW(const StepContext& context, std::vector<ParamSpec> tensors,
               const StepOptions& options);

  /// Weights, gradients, masters and moments on one rank.
  static Index state_bytes(const ParamLayout& layout, const StepOptions& options);

  /// Sets the masters, and the weights from them. Each rank asks `values_of` only for the tensors
  /// that it holds a part of.
  void load_weights(const std::function<std::vector<float>(ParamId)>& values_of);
  /// Sets the counters, and each tensor's count of updates.
  void load_counters(const StepCounters& counters, const std::vector<std::uint64_t>& update_counts);

  void begin_micro_batch(MicroBatch position);
  TensorView weight(ParamId id) override { return weights_.acquire(id); }
  GradientSlot gradient(ParamId id) override { return reducer_.slot(id); }
  void finish_gradient(ParamId id) override { reducer_.finish_use(id); }

  /// In device memory.
  const float* loss_scale() const { return &state_.counters().data()->loss_scale; }
  /// Where backward adds up a micro-batch's loss and valid tokens, in device memory. Micro-batches
  /// are numbered across all ranks.
  LossTally* tally(Index micro_batch) const;

  /// Throws on all ranks if the reference check runs and fails.
  StepReport step();

  /// In place of step() while the stream is being captured into a graph, after a plain step of the
  /// same shapes. The rate, the loss scale and skips all live on the device, so replays follow
  /// them.
  /// Destroy the graph before the communicator, whose shutdown waits for it.
  void capture_step();
  /// After each replay of that graph. A reference check that falls due waits for the next step().
  StepReport count_replay();

  const ParamLayout& layout() const { return layout_; }
  const AdamState& state() const { return state_; }
  /// Of what was really allocated.
  Index state_bytes() const;
  Index reference_checks() const { return check_.passed(); }

 private:
  void require_room_to_count();
  void reduce_and_decide();
  StepReport queue_report();
  void update_and_gather();
  void update(Index bucket);

  StepContext context_;
  StepOptions options_;
  ParamLayout layout_;
  /// One rank has nothing to overlap, and so no stream for it.
  std::unique_ptr<Stream> side_stream_;
  Stream& traffic_;

  DeviceArray<Block> blocks_;
  DeviceArray<std::uint8_t> decays_;
  DeviceArray<UpdateCoefficients> coefficients_;
  DeviceArray<StepResult> result_;
  ResultRing results_;
  StepLedger ledger_;
  GradientReducer reducer_;
  WeightStore weights_;
  AdamState state_;
  ReferenceCheck check_;

  /// No update count exceeds this. The host keeps it so as not to ask the device.
  std::uint64_t most_updates_ = 0;
  bool last_micro_batch_begun_ = false;
  StreamGuard traffic_guard_{traffic_};
  StreamGuard stream_guard_{context_.stream};
};

}  // namespace lockstep
