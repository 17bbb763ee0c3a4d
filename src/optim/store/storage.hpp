#pragma once

#include <memory>
#include <vector>

#include "optim/rules/update_rule.hpp"
#include "optim/store/bucket_reduction.hpp"
#include "optim/store/weight_store.hpp"

namespace lockstep {

/// All that is kept for the tensors of one format. A frozen segment has only weights.
struct SegmentStores {
  std::unique_ptr<WeightStore> weights;
  /// The same, under ZeRO-3.
  ShardedWeights* sharded_weights = nullptr;
  std::unique_ptr<GradStore> gradients;
  std::unique_ptr<BucketReduction> reduction;
  /// Null where the weights are their own masters.
  std::unique_ptr<FlatArray> master;
  /// The update rule's.
  std::vector<std::unique_ptr<FlatArray>> slots;
};

/// The one place that decides where a tensor lives: it chooses each segment's stores.
class Storage {
 public:
  /// Collective.
  Storage(const StepContext& context, const ParamLayout& layout, const Options& options);

  // What the constructor will allocate.
  static Index bytes(const ParamLayout& layout, const Options& options);
  static Index staging_bytes(const ParamLayout& layout, const Options& options);
  /// What it did, apart from staging.
  Index bytes() const;

  const StoreContext& context() const { return context_; }
  const std::vector<SegmentStores>& segments() const { return segments_; }
  const SegmentStores& of_bucket(Index bucket) const {
    return at(context_.layout.bucket(bucket).begin);
  }
  /// A tensor with no elements has no store at all.
  const SegmentStores& of_tensor(ParamId id) const;
  bool shares_weights() const { return shares_weights_; }

  // Of part of a tensor. The view is not given if there is no such array. In a pool, it is where
  // the values are when their unit is there.
  TensorView weights(ParamId id, Range elements) const;
  TensorView gradients(ParamId id, Range elements) const;
  TensorView sums(ParamId id, Range elements) const;

  /// For elements of one segment that this rank updates.
  UpdateArrays update_arrays(Range elements) const;

 private:
  const SegmentStores& at(Index position) const {
    return segments_[context_.layout.segment_at(position)];
  }

  StoreContext context_;
  std::vector<SegmentStores> segments_;
  SegmentStores none_;
  bool shares_weights_ = false;
  StreamGuard guard_{context_.stream};
};

}  // namespace lockstep
