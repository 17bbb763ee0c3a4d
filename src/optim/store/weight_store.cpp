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

std::unique_ptr<WeightStore> make_weight_store(const StoreContext& context, const Segment& segment,
                                               bool share) {
  const Format& format = segment.format;
  if (format.weights != Owner::optimizer)
    return std::make_unique<CallersWeights>(context, format.weight_dtype);
  const Index bytes = segment.elements.size() * size_of(format.weight_dtype);
  const bool is_all_gathered = context.sharded && !format.frozen();
  Buffer buffer = share && is_all_gathered ? context.communicator.allocate_common(bytes) : Buffer();
  const bool is_shared = buffer.bytes() > 0;
  if (!is_shared)
    buffer = is_all_gathered ? context.allocate_for_collectives(bytes) : context.allocate(bytes);
  return std::make_unique<OwnedWeights>(context, segment, std::move(buffer), is_shared);
}

}  // namespace lockstep
