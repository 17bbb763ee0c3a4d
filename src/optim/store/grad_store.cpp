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
  return std::make_unique<OwnedGrads>(context, segment, dtype);
}

}  // namespace lockstep
