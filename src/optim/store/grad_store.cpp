#include "optim/store/grad_store.hpp"

namespace lockstep {
namespace {

/// In a flat buffer, which collectives use in place.
class OwnedGrads final : public GradStore {
 public:
  OwnedGrads(const StoreContext& context, const Segment& segment, DType dtype)
      : context_(context),
        array_(context.layout, segment, dtype,
               context.allocate_for_collectives(segment.elements.size() * size_of(dtype))) {}

  const ElementArray& array() const override { return array_; }
  TensorView pack(Range bucket, DType /*dtype*/, Stream& /*stream*/) override {
    return array_.flat(bucket);
  }
  void unpack(TensorView /*packed*/, Range /*bucket*/, Stream& /*stream*/) override {}

  void mark_missing(ParamId id) override {
    const TensorView stale = array_.flat(context_.layout.elements_of(id));
    context_.stream.zero(stale.data, stale.bytes());
  }
  void zero() override { array_.zero(context_.stream); }

 private:
  const StoreContext& context_;
  FlatArray array_;
};

/// ZeRO-2 and ZeRO-3: a unit has a buffer from its first gradient until it has been reduced.
class PooledGrads final : public GradStore {
 public:
  PooledGrads(const StoreContext& context, const Segment& segment, DType dtype)
      : context_(context), pool_(context, segment, dtype) {}

  const ElementArray& array() const override { return pool_; }
  TensorView pack(Range bucket, DType /*dtype*/, Stream& /*stream*/) override {
    return pool_.flat(bucket);
  }
  void unpack(TensorView /*packed*/, Range /*bucket*/, Stream& /*stream*/) override {}

  void claim(Index bucket) override {
    PooledArray::Slot& slot = pool_.slot_of(bucket);
    if (std::exchange(slot.occupant, bucket) == bucket) return;
    const Phase phase(context_.device, Work::communication);
    // Otherwise backward would overwrite the unit before, which is still being reduced.
    context_.stream.wait(*slot.done);
    if (starts_as_zeros_) clear(context_.layout.bucket(bucket));
  }
  void release(Index bucket, Stream& reducing) override {
    PooledArray::Slot& slot = pool_.slot_of(bucket);
    reducing.record(*slot.done);
    slot.occupant = -1;
  }

  void mark_missing(ParamId id) override { clear(context_.layout.elements_of(id)); }
  void clear_missing() override { starts_as_zeros_ = false; }
  void zero() override {
    starts_as_zeros_ = true;
    for (const auto& [number, slot] : pool_.slots()) {
      if (slot.occupant >= 0) clear(context_.layout.bucket(slot.occupant));
    }
  }

 private:
  void clear(Range elements) const {
    const TensorView stale = pool_.flat(elements);
    context_.stream.zero(stale.data, stale.bytes());
  }

  const StoreContext& context_;
  PooledArray pool_;
  /// In this round.
  bool starts_as_zeros_ = false;
};

/// In the caller's tensors, which never move.
class CallersGrads final : public GradStore {
 public:
  CallersGrads(const StoreContext& context, const Segment& segment, DType dtype)
      : context_(context),
        elements_(segment.elements),
        all_(context, dtype, &TensorPlan::gradients),
        present_(context, dtype, &TensorPlan::gradients) {
    missing_.reserve(context.layout.tensor_count());
  }

  const ElementArray& array() const override { return present_; }
  TensorView pack(Range bucket, DType dtype, Stream& stream) override {
    return present_.stage(bucket, bucket, dtype, stream);
  }
  void unpack(TensorView packed, Range bucket, Stream& stream) override {
    all_.unstage(packed, bucket, bucket, stream);
  }

  void mark_missing(ParamId id) override {
    present_.move(id, nullptr);
    missing_.push_back(id);
  }
  void clear_missing() override {
    for (const ParamId id : missing_) present_.move(id, context_.layout.tensors()[id].gradients);
    missing_.clear();
  }
  void zero() override {
    context_.ops.copy_blocks({context_.blocks(elements_), {}, all_.blocks(elements_)},
                             context_.stream);
  }

 private:
  const StoreContext& context_;
  Range elements_;
  ExternalArray all_;
  /// The same, but null for those that are missing.
  ExternalArray present_;
  std::vector<ParamId> missing_;
};

/// Wherever the caller says in each step, as an autograd's do. They are only read.
class LentGrads final : public GradStore {
 public:
  LentGrads(const StoreContext& context, DType dtype)
      : array_(context, dtype, &TensorPlan::gradients) {}

  const ElementArray& array() const override { return array_; }
  TensorView pack(Range bucket, DType dtype, Stream& stream) override {
    return array_.stage(bucket, bucket, dtype, stream);
  }
  void unpack(TensorView /*packed*/, Range /*bucket*/, Stream& /*stream*/) override {}

  void lend(ParamId id, void* address) override { array_.move(id, address); }
  void mark_missing(ParamId id) override { array_.move(id, nullptr); }
  void zero() override {}

 private:
  ExternalArray array_;
};

}  // namespace

std::unique_ptr<GradStore> make_grad_store(const StoreContext& context, const Segment& segment) {
  const DType dtype = segment.format.gradient_dtype;
  switch (segment.format.gradients) {
    case Owner::caller: return std::make_unique<CallersGrads>(context, segment, dtype);
    case Owner::caller_per_step: return std::make_unique<LentGrads>(context, dtype);
    case Owner::optimizer: break;
  }
  if (has_pooled_gradients(segment.format, context.stage))
    return std::make_unique<PooledGrads>(context, segment, dtype);
  return std::make_unique<OwnedGrads>(context, segment, dtype);
}

}  // namespace lockstep
