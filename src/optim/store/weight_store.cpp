#include "optim/store/weight_store.hpp"

namespace lockstep {
namespace {

/// In a flat buffer, which collectives use in place.
class OwnedWeights final : public WeightStore {
 public:
  OwnedWeights(const StoreContext& context, const Segment& segment, Buffer buffer, bool is_shared)
      : context_(context),
        array_(context.layout, segment, segment.format.weight_dtype, std::move(buffer)),
        is_shared_(is_shared) {}

  const ElementArray& array() const override { return array_; }
  bool is_shared() const override { return is_shared_; }

  void all_gather(Index bucket, Stream& stream) override {
    context_.communicator.all_gather(array_.flat(context_.layout.bucket(bucket)), stream);
  }
  void broadcast(Index bucket, Stream& stream) override {
    context_.communicator.broadcast(array_.flat(context_.layout.bucket(bucket)), 0, stream);
  }

 private:
  const StoreContext& context_;
  FlatArray array_;
  bool is_shared_;
};

/// In the caller's tensors, from which each bucket passes through the staging buffer.
class CallersWeights final : public WeightStore {
 public:
  CallersWeights(const StoreContext& context, DType dtype)
      : context_(context), dtype_(dtype), array_(context, dtype, &TensorPlan::weights) {}

  const ElementArray& array() const override { return array_; }

  void all_gather(Index bucket, Stream& stream) override {
    const Range whole = context_.layout.bucket(bucket);
    const Range own = context_.own_shard(bucket);
    const TensorView staged = array_.stage(whole, own, dtype_, stream);
    context_.communicator.all_gather(staged, stream);
    array_.unstage(staged, whole, {whole.begin, own.begin}, stream);
    array_.unstage(staged, whole, {own.end, whole.end}, stream);
  }

  void broadcast(Index bucket, Stream& stream) override {
    const Range whole = context_.layout.bucket(bucket);
    const TensorView staged = array_.stage(whole, whole, dtype_, stream);
    context_.communicator.broadcast(staged, 0, stream);
    array_.unstage(staged, whole, whole, stream);
  }

 private:
  const StoreContext& context_;
  DType dtype_;
  ExternalArray array_;
};

}  // namespace

ShardedWeights::ShardedWeights(const StoreContext& context, const Segment& segment)
    : context_(context),
      shards_(context.layout, segment, master_dtype(segment.format),
              context.allocate(context.held_size(segment) * size_of(master_dtype(segment.format)))),
      pool_(context, segment, segment.format.weight_dtype) {}

void ShardedWeights::all_gather(Index bucket, Stream& stream) {
  const Range own = context_.own_shard(bucket);
  context_.ops.convert(shards_.flat(own), pool_.flat(own), stream);
  context_.communicator.all_gather(pool_.flat(context_.layout.bucket(bucket)), stream);
  PooledArray::Slot& slot = pool_.slot_of(bucket);
  stream.record(*slot.done);
  slot.occupant = bucket;
  if (awaited_ == bucket) awaited_ = -1;
}

void ShardedWeights::await(Index bucket) {
  // Otherwise a layer would read the weights of the unit that was there before.
  if (std::exchange(awaited_, bucket) != bucket) context_.stream.wait(*pool_.slot_of(bucket).done);
}

void ShardedWeights::empty_pool() {
  for (auto& [number, slot] : pool_.slots()) slot.occupant = -1;
}

std::unique_ptr<WeightStore> make_weight_store(const StoreContext& context, const Segment& segment,
                                               bool share) {
  const Format& format = segment.format;
  if (format.weights != Owner::optimizer)
    return std::make_unique<CallersWeights>(context, format.weight_dtype);
  if (has_sharded_weights(format, context.stage))
    return std::make_unique<ShardedWeights>(context, segment);
  const Index bytes = segment.elements.size() * size_of(format.weight_dtype);
  const bool is_all_gathered = context.stage > 0 && !format.frozen();
  Buffer buffer = share && is_all_gathered ? context.communicator.allocate_common(bytes) : Buffer();
  const bool is_shared = buffer.bytes() > 0;
  if (!is_shared)
    buffer = is_all_gathered ? context.allocate_for_collectives(bytes) : context.allocate(bytes);
  return std::make_unique<OwnedWeights>(context, segment, std::move(buffer), is_shared);
}

}  // namespace lockstep
