#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/loaded.hpp"
#include "lockstep/options.hpp"
#include "lockstep/parameter.hpp"
#include "lockstep/step_report.hpp"
#include "lockstep/world.hpp"

namespace lockstep {

namespace detail {
struct OptimizerInternals;
}  // namespace detail

struct Diagnostics {
  /// What this rank has allocated for weights, gradients, masters and moments.
  Index state_bytes = 0;
  /// And for data on its way between ranks, the pools of ZeRO-2 and ZeRO-3 included.
  Index staging_bytes = 0;
  /// Such as "shared memory".
  std::string transport{};
  /// How many have passed.
  Index reference_checks = 0;
  /// Whether Options::share_weights could be followed.
  bool shares_weights = false;
};

/// Data-parallel AdamW, and Muon for the groups that ask for it: reduce, check, clip, update this
/// rank's shard, all-gather.
///
/// All work is in the order of the world's context. Every rank must make the calls marked
/// collective, in the same order.
class ShardedAdamW {
 public:
  /// Collective. List the parameters in the order of the forward pass. All ranks' values become
  /// rank 0's; Flat ones must then be given theirs, by write() or broadcast_weights().
  ShardedAdamW(const World& world, const std::vector<Parameter>& parameters,
               const Options& options = {});
  ShardedAdamW(ShardedAdamW&&) noexcept;
  ShardedAdamW& operator=(ShardedAdamW&&) noexcept;
  /// Collective on GPUs, unless an exception is unwinding.
  ~ShardedAdamW();

  /// Collective. It zeroes no gradient. The caller's own keep their values; Flat ones are undefined
  /// afterwards. Under Reduction::allreduce, both hold the sum.
  StepReport step(const StepOptions& options = {});

  ParamId id_of(std::string_view name) const;
  /// Its address never changes. Flat memory ends with the optimizer, as that of loss_scale() does.
  /// With Options::defer_gather, the stream waits here for its all-gather.
  const Tensor& weight(ParamId id);
  /// Under Options::zero 2 and 3, call it in each micro-batch, last unit first: it claims the
  /// unit's buffer, whose contents are then undefined. A gradient that is not asked for is missing.
  const Tensor& gradient(ParamId id) const;

  // Under Options::zero 3, a Flat weight is whole only while its unit is in the pool. Ask for units
  // first to last, and then in backward last to first; any may be left out. The next is prefetched.

  /// As weight(), and keeps the unit until release_weight(). One from weight() alone lasts only
  /// until another unit is asked for.
  const Tensor& acquire_weight(ParamId id);
  /// Kernels that are already queued may still read it.
  void release_weight(ParamId id);
  /// Collective, in place of a backward pass and end_micro_batch(), as in a validation. A rank that
  /// has nothing to compute must call it too. Below stage 3 it does nothing.
  void end_inference();

  /// Optional, and for the last micro-batch only: ends one of the gradient's uses. After the last,
  /// its reduction may start, and it must be left alone until step().
  void finish_gradient(ParamId id);
  /// For a Lent gradient, in place of finish_gradient(); without it, this rank has none in this
  /// step. It is only read, until the end of step() or end_micro_batch(), and must overlap no
  /// weight.
  void lend_gradient(ParamId id, const Tensor& gradient);
  /// Where there is end_micro_batch(), gives Lent gradients back sooner: those that it returns may
  /// be freed. The stream waits for all reductions but those that began since the last call.
  [[nodiscard]] std::vector<ParamId> reclaim_gradients();
  /// Says that this rank has none in this step, whatever the buffer holds. A parameter that has
  /// none on any rank is left untouched, without decay.
  void no_gradient(ParamId id);
  /// With Reduction::ordered or Options::zero 2 and 3, after each of this rank's micro-batches,
  /// whose gradients must hold it alone. finish_gradient() and no_gradient() are then for any
  /// micro-batch, and last until this. It waits for the other ranks, of which one with no
  /// micro-batch joins in step(): such a rank must make no collective call of its own before that.
  void end_micro_batch();
  void zero_gradients();

  // An audit finds a device that computes wrongly. Between steps, all ranks run forward and
  // backward on one and the same micro-batch, with deterministic kernels, between these two
  // collective calls. Nothing is reduced or updated, and no tally() may be written.

  void begin_audit();
  /// In place of end_micro_batch(). Returns the ranks whose gradients differ from those that most
  /// have; all, if that is a tie; and none, if all agree.
  [[nodiscard]] std::vector<int> end_audit();

  /// What backward must multiply the loss by: an fp32 scalar on the device, at a fixed address.
  const Tensor& loss_scale() const;
  /// Where a kernel adds a micro-batch's loss and count, on the device. Each tally is for one rank
  /// to write, and is zero again after a step.
  LossTally* tally(Index index) const;

  // All ranks must set the same, or steps are skipped until they do.

  /// The rate of all parameters whose group has none of its own. The schedule still multiplies it.
  void set_lr(double lr);
  /// Changes the fields that `changes` gives; with an empty name, those of Options::adamw.
  void set(const Group& changes);

  /// Steps applied, which skipped ones are not. It waits for the device.
  std::uint64_t step_count() const;
  /// The same for each parameter, which falls behind when it has no gradient.
  std::vector<std::uint64_t> update_counts() const;
  /// Collective.
  void set_counts(std::uint64_t step_count, std::span<const std::uint64_t> update_counts);
  /// Collective. Moments, counts, the schedule and the loss scale start again; weights stay.
  void reset();

  /// Collective. A whole tensor on rank 0, and nothing on the others.
  std::vector<float> read(Quantity quantity, ParamId id) const;
  /// Not collective, and only under Options::zero 0: this rank's own copy of what read() gives.
  std::vector<float> read_replica(Quantity quantity, ParamId id) const;
  /// Collective, with rank 0's values. Writing a master sets the weight too.
  void write(Quantity quantity, ParamId id, std::span<const float> values);
  /// Collective. Gives all weights and masters their values, and no rank needs a whole tensor: each
  /// calls `fill` for runs of elements that it holds, starting at element `first` of parameter
  /// `id`.
  void initialize(
      const std::function<void(ParamId id, Index first, std::span<float> values)>& fill);
  /// Collective, after the caller has changed weights: gives every rank rank 0's, and takes the
  /// masters of the changed elements from them.
  void broadcast_weights();
  /// Not collective, after all ranks have changed a weight alike: takes those masters, and no more.
  void adopt_weight(ParamId id);
  /// Collective, between steps. Goes on from an optimizer of the same world, stage and weights that
  /// had other parameters: takes its counts and loss scale, and for each parameter the state of the
  /// one that `sources` names there. With -1 or a frozen source, a parameter starts afresh.
  void take_state(ShardedAdamW& earlier, std::span<const ParamId> sources);

  /// Collective, between steps. Writes a folder that any number of ranks can load, with rank 0's
  /// `extra` bytes in it. All ranks must see `path`, where nothing may be yet, and where it appears
  /// whole or not at all. After a failure to write, training can go on.
  void save(const std::filesystem::path& path, std::string_view extra = {}) const;
  /// Collective. Takes weights, moments, counts and the loss scale, matching parameters by name.
  [[nodiscard]] Loaded load(const std::filesystem::path& path);
  /// Collective. Takes only the weights, whatever rules trained them, and changes nothing else.
  void load_weights(const std::filesystem::path& path);

  // These two take the parameters in that `order`, or if it is empty in their own.

  /// Collective, between steps. Writes the masters into a folder that all ranks see, as
  /// `transformers` reads them: model.safetensors or, beyond `shard_bytes`, shards with their
  /// index, by many ranks. They replace any weights that were there, once all are written.
  void export_weights(const std::filesystem::path& folder, std::span<const ParamId> order = {},
                      Index shard_bytes = 5'000'000'000) const;
  /// Collective, between steps. Of all masters and moments, whatever the ranks and the stage.
  std::string state_hash(std::span<const ParamId> order = {}) const;

  /// In place of step() while the stream is being captured into a CUDA graph, after a plain step.
  /// Calls of finish_gradient() and no_gradient() belong in the capture, and hold for every replay.
  /// Replays follow the schedule, set() and the loss scale. Destroy the graph before the optimizer.
  void capture_step();
  /// After each replay. A reference check that falls due waits for the next step(), and only
  /// step() and save() compare the ranks' weights.
  StepReport count_replay();

  Diagnostics diagnostics() const;

 private:
  friend class Checkpoints;
  friend struct detail::OptimizerInternals;
  class Impl;

  /// Collective.
  std::unique_ptr<detail::PlannedSave> plan_save(const std::filesystem::path& path,
                                                 std::string_view extra) const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
