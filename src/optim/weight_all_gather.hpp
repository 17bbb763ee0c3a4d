#pragma once

#include <memory>
#include <vector>

#include "optim/store/stores.hpp"

namespace lockstep {

/// Brings the other ranks' shards of the weights up to date.
class WeightGatherer {
 public:
  WeightGatherer(const StepContext& context, Stream& traffic, const ParamLayout& layout,
                 const TensorStore& store, bool sharded);

  /// In which a step must gather the buckets, and forward needs them.
  const std::vector<Index>& order() const { return order_; }
  /// Starts to gather a bucket once the computing stream has written this rank's part of it.
  void gather(Index bucket);

  /// Makes the computing stream wait for the tensor's gather, and no later one.
  void await(ParamId id);
  void await_all() { await_turns(std::ssize(order_)); }

  /// Gives all ranks rank 0's weights, the frozen ones too, in the computing stream's order.
  void broadcast();

 private:
  void gather_callers_weights(Index bucket);
  void await_turns(Index count);

  StepContext context_;
  Stream& traffic_;
  const ParamLayout& layout_;
  const TensorStore& store_;
  bool sharded_;
  std::vector<Index> order_;
  /// By bucket, its place in that order, counted from 1; or 0 if it is frozen.
  std::vector<Index> turn_of_;
  /// This rank's part of the bucket holds its new values.
  std::unique_ptr<Event> updated_;
  /// By turn: all parts do.
  std::vector<std::unique_ptr<Event>> gathered_;
  Index awaited_turns_;
};

}  // namespace lockstep
