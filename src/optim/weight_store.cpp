#include "optim/weight_store.hpp"

#include <algorithm>

namespace lockstep {

WeightStore::WeightStore(const StepContext& context, Stream& traffic, const ParamLayout& layout,
                         const StepOptions& options)
    : context_(context),
      traffic_(traffic),
      layout_(layout),
      dtype_(options.weight_dtype),
      sharded_(options.sharded),
      weights_(sharded_ ? context.communicator.allocate(layout.size() * size_of(dtype_))
                        : context.device.allocate(layout.size() * size_of(dtype_))),
      updated_(context.device.create_event()),
      gathered_(layout.bucket_count()),
      awaited_buckets_(layout.bucket_count()) {
  for (auto& event : gathered_) event = context.device.create_event();
  context.stream.zero(weights_.data(), weights_.bytes());
  context.stream.synchronize();
}

void WeightStore::gather(Index bucket) {
  if (!sharded_) return;
  context_.stream.record(*updated_);
  traffic_.wait(*updated_);
  context_.communicator.all_gather(weights().elements(layout_.bucket(bucket)), traffic_);
  traffic_.record(*gathered_[bucket]);
  awaited_buckets_ = std::min(awaited_buckets_, bucket);
}

void WeightStore::await_buckets(Index count) {
  if (count <= awaited_buckets_) return;
  context_.stream.wait(*gathered_[count - 1]);
  awaited_buckets_ = count;
}

TensorView WeightStore::acquire(ParamId id) {
  await_buckets(layout_.buckets_of(id).end);
  return layout_.tensors()[id].view(weights().address_of(layout_.elements_of(id).begin), dtype_);
}

}  // namespace lockstep
