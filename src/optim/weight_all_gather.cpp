#include "optim/weight_all_gather.hpp"

#include <algorithm>

namespace lockstep {

WeightAllGather::WeightAllGather(const Storage& storage, Stream& comm_stream)
    : storage_(storage),
      context_(storage.context()),
      comm_stream_(comm_stream),
      order_(context_.layout.trained_buckets()),
      turn_of_(context_.layout.bucket_count()),
      updated_(context_.device.create_event()) {
  for (const Index bucket : order_) {
    // Of a shared copy there is nothing to move, and the last all-gather finds all ranks done with
    // it.
    const bool moves = !storage.of_bucket(bucket).weights->is_shared() || bucket == order_.back();
    const bool has_collective = context_.stage > 0 && context_.layout.ranks() > 1 && moves &&
                                storage.of_bucket(bucket).sharded_weights == nullptr;
    if (!has_collective) continue;
    gathered_.push_back(context_.device.create_event());
    turn_of_[bucket] = awaited_turns_ = std::ssize(gathered_);
  }
}

void WeightAllGather::wait_for_compute_stream() {
  // Otherwise a collective would send weights that the update has yet to write, and overwrite
  // those that backward is still reading.
  context_.stream.record(*updated_);
  comm_stream_.wait(*updated_);
}

void WeightAllGather::start(Index bucket) {
  if (turn_of_[bucket] == 0) return;
  const Phase phase(context_.device, Work::gather);
  wait_for_compute_stream();
  storage_.of_bucket(bucket).weights->all_gather(bucket, comm_stream_);
  const Index earlier_turns = turn_of_[bucket] - 1;
  comm_stream_.record(*gathered_[earlier_turns]);
  awaited_turns_ = std::min(awaited_turns_, earlier_turns);
}

void WeightAllGather::await_turns(Index count) {
  if (count <= awaited_turns_) return;
  const Phase phase(context_.device, Work::gather);
  // Otherwise forward would read the other ranks' shards as they were before the step.
  context_.stream.wait(*gathered_[count - 1]);
  awaited_turns_ = count;
}

void WeightAllGather::await(ParamId id) {
  if (storage_.shares_weights()) return await_all();
  const Range buckets = context_.layout.buckets_of(id);
  if (!buckets.empty()) await_turns(turn_of_[buckets.end - 1]);
}

void WeightAllGather::broadcast() {
  if (context_.world.size() == 1) return;
  // On the stream of all other collectives: NCCL may launch from a thread of its own, where a
  // caller's cudaStreamPerThread would mean another stream.
  wait_for_compute_stream();
  for (Index bucket = 0; bucket < context_.layout.bucket_count(); ++bucket)
    storage_.of_bucket(bucket).weights->broadcast(bucket, comm_stream_);
  // Otherwise the caller's next kernel would read this rank's old weights.
  comm_stream_.record(*updated_);
  context_.stream.wait(*updated_);
}

}  // namespace lockstep
