#pragma once

#include <memory>
#include <vector>

#include "optim/store/storage.hpp"

namespace lockstep {

/// Brings the other ranks' shards of the weights up to date, beside the next forward pass.
class WeightAllGather {
 public:
  WeightAllGather(const Storage& storage, Stream& comm_stream);

  /// In which a step must all-gather the buckets, and forward needs them.
  const std::vector<Index>& order() const { return order_; }
  /// Starts a bucket's all-gather once the compute stream has written this rank's shard of it.
  void start(Index bucket);

  /// Makes the compute stream wait for the tensor's all-gather, and no later one.
  void await(ParamId id);
  void await_all() { await_turns(std::ssize(gathered_)); }

  /// Gives all ranks rank 0's weights, the frozen ones too, in the compute stream's order.
  void broadcast();

 private:
  void wait_for_compute_stream();
  void await_turns(Index count);

  const Storage& storage_;
  const StoreContext& context_;
  Stream& comm_stream_;
  std::vector<Index> order_;
  /// By bucket, its place among the all-gathers, counted from 1; or 0 if it has none.
  std::vector<Index> turn_of_;
  std::unique_ptr<Event> updated_;
  /// By turn: all shards of the bucket hold their new values.
  std::vector<std::unique_ptr<Event>> gathered_;
  Index awaited_turns_ = 0;
};

}  // namespace lockstep
