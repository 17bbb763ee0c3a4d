#include "optim/weight_all_gather.hpp"

#include <algorithm>

namespace lockstep {

WeightGatherer::WeightGatherer(const StepContext& context, Stream& traffic,
                               const ParamLayout& layout, const TensorStore& store, bool sharded)
    : context_(context),
      traffic_(traffic),
      layout_(layout),
      store_(store),
      sharded_(sharded),
      order_(layout.trained_buckets()),
      turn_of_(layout.bucket_count()),
      updated_(context.device.create_event()),
      awaited_turns_(std::ssize(order_)) {
  for (const Index bucket : order_) {
    gathered_.push_back(context.device.create_event());
    turn_of_[bucket] = std::ssize(gathered_);
  }
}

void WeightGatherer::gather(Index bucket) {
  if (!sharded_ || layout_.ranks() == 1) return;
  // Of a shared copy there is nothing to move, and the last gather finds all ranks done with it.
  if (store_.shares_weights_of(bucket) && bucket != order_.back()) return;
  const Phase phase(context_.device, Work::gather);
  const Range whole = layout_.bucket(bucket);
  context_.stream.record(*updated_);
  traffic_.wait(*updated_);
  if (!layout_.format_at(whole.begin).callers_weights) {
    context_.communicator.all_gather(store_.flat(Role::weights, whole), traffic_);
  } else {
    gather_callers_weights(bucket);
  }
  const Index earlier_turns = turn_of_[bucket] - 1;
  traffic_.record(*gathered_[earlier_turns]);
  awaited_turns_ = std::min(awaited_turns_, earlier_turns);
}

void WeightGatherer::gather_callers_weights(Index bucket) {
  const Range whole = layout_.bucket(bucket);
  const Range own = store_.held(bucket);
  const BlockArray weights = store_.array(Role::weights, whole);
  const TensorView staging = store_.staging(weights.dtype, whole);
  const BlockArray staged = block_array(staging, whole.begin);
  context_.ops.copy_blocks({store_.blocks(own), weights, staged}, traffic_);
  context_.communicator.all_gather(staging, traffic_);
  for (const Range others : {Range{whole.begin, own.begin}, Range{own.end, whole.end}}) {
    context_.ops.copy_blocks({store_.blocks(others), staged, weights, true}, traffic_);
  }
}

void WeightGatherer::await_turns(Index count) {
  if (count <= awaited_turns_) return;
  const Phase phase(context_.device, Work::gather);
  context_.stream.wait(*gathered_[count - 1]);
  awaited_turns_ = count;
}

void WeightGatherer::await(ParamId id) {
  const Range buckets = layout_.buckets_of(id);
  if (store_.shares_weights()) return await_all();
  if (!buckets.empty()) await_turns(turn_of_[buckets.end - 1]);
}

void WeightGatherer::broadcast() {
  if (layout_.ranks() == 1) return;
  // On the stream of all other collectives: NCCL may launch from a thread of its own, where a
  // caller's cudaStreamPerThread would mean another stream.
  context_.stream.record(*updated_);
  traffic_.wait(*updated_);
  for (Index bucket = 0; bucket < layout_.bucket_count(); ++bucket) {
    const Range whole = layout_.bucket(bucket);
    if (!layout_.format_at(whole.begin).callers_weights) {
      context_.communicator.broadcast(store_.flat(Role::weights, whole), 0, traffic_);
      continue;
    }
    const BlockArray weights = store_.array(Role::weights, whole);
    const TensorView staging = store_.staging(weights.dtype, whole);
    const BlockArray staged = block_array(staging, whole.begin);
    context_.ops.copy_blocks({store_.blocks(whole), weights, staged}, traffic_);
    context_.communicator.broadcast(staging, 0, traffic_);
    context_.ops.copy_blocks({store_.blocks(whole), staged, weights}, traffic_);
  }
  traffic_.record(*updated_);
  context_.stream.wait(*updated_);
}

}  // namespace lockstep
