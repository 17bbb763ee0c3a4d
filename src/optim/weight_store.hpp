#pragma once

#include <memory>
#include <vector>

#include "optim/options.hpp"
#include "optim/param_layout.hpp"

namespace lockstep {

/// Owns the weights that the model computes with, and brings the other ranks' shards up to date.
class WeightStore {
 public:
  WeightStore(const StepContext& context, Stream& traffic, const ParamLayout& layout,
              const StepOptions& options);

  /// The flat array, whose gather may still be under way.
  TensorView weights() const { return weights_.view(dtype_); }

  /// Starts to gather a bucket once the computing stream has written this rank's part of it. The
  /// buckets of a step must come first to last, which is the order that forward needs them in.
  void gather(Index bucket);

  /// Makes the computing stream wait for the tensor's gather, and no later one.
  TensorView acquire(ParamId id);
  void acquire_all() { await_buckets(layout_.bucket_count()); }

 private:
  void await_buckets(Index count);

  StepContext context_;
  Stream& traffic_;
  const ParamLayout& layout_;
  DType dtype_;
  bool sharded_;
  Buffer weights_;
  /// This rank's part of the bucket holds its new values.
  std::unique_ptr<Event> updated_;
  /// By bucket: all parts do.
  std::vector<std::unique_ptr<Event>> gathered_;
  Index awaited_buckets_;
};

}  // namespace lockstep
