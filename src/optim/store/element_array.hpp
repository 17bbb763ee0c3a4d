#pragma once

#include <map>
#include <utility>
#include <vector>

#include "optim/store/store_context.hpp"

namespace lockstep {

/// Where one quantity of a segment's elements lies. A range that it is asked for is of positions in
/// the layout, and lies within what this rank has of one bucket, or else the rank has all.
class ElementArray : public Interface {
 public:
  /// Of part of one tensor.
  virtual TensorView view(ParamId id, Range elements) const = 0;
  /// For kernels.
  virtual BlockArray blocks(Range elements) const = 0;
  /// What the optimizer has allocated for it.
  virtual Index bytes() const = 0;
};

/// In one buffer of the optimizer's: the whole segment, or this rank's shards of it end to end.
class FlatArray final : public ElementArray {
 public:
  FlatArray(const ParamLayout& layout, const Segment& segment, DType dtype, Buffer buffer)
      : layout_(layout),
        origin_(segment.elements.begin),
        buffer_(std::move(buffer)),
        all_(buffer_.view(dtype)),
        is_whole_(all_.size() == segment.elements.size()) {}

  TensorView flat(Range elements) const;
  void zero(Stream& stream) const { stream.zero(buffer_.data(), buffer_.bytes()); }

  TensorView view(ParamId /*id*/, Range elements) const override { return flat(elements); }
  BlockArray blocks(Range elements) const override {
    return {flat(elements).data, all_.dtype, elements.begin};
  }
  Index bytes() const override { return buffer_.bytes(); }

 private:
  const ParamLayout& layout_;
  Index origin_;
  Buffer buffer_;
  TensorView all_;
  bool is_whole_;
};

/// In a few buffers, in which whole units take turns. A unit always has the same one, since every
/// rank must give a collective the same part of the same allocation.
class PooledArray final : public ElementArray {
 public:
  /// Collective.
  PooledArray(const StoreContext& context, const Segment& segment, DType dtype);

  /// By slot, the elements of its largest unit.
  static std::map<Index, Index> slot_sizes(const ParamLayout& layout, const Segment& segment);

  struct Slot {
    Buffer buffer;
    /// The end of the last collective on it.
    std::unique_ptr<Event> done;
    /// The bucket that has it, or -1.
    Index occupant = -1;
  };

  Slot& slot_of(Index bucket) { return slots_.at(layout_.unit_of(bucket).slot); }
  std::map<Index, Slot>& slots() { return slots_; }
  TensorView flat(Range elements) const;

  TensorView view(ParamId /*id*/, Range elements) const override { return flat(elements); }
  BlockArray blocks(Range elements) const override {
    return {flat(elements).data, dtype_, elements.begin};
  }
  /// The pool counts as staging.
  Index bytes() const override { return 0; }

 private:
  const ParamLayout& layout_;
  DType dtype_;
  std::map<Index, Slot> slots_;
};

/// In the caller's memory, tensor by tensor. Kernels find it through a table on the device.
class ExternalArray final : public ElementArray {
 public:
  ExternalArray(const StoreContext& context, DType dtype, void* TensorPlan::* address);

  /// In the compute stream's order. At null, a tensor reads as zeros.
  void move(ParamId id, void* address);
  /// Copies between the array and the staging buffer, which then holds `bucket` in `dtype`.
  TensorView stage(Range bucket, Range part, DType dtype, Stream& stream) const;
  void unstage(TensorView staged, Range bucket, Range part, Stream& stream) const;

  TensorView view(ParamId id, Range elements) const override;
  BlockArray blocks(Range /*elements*/) const override {
    return {.dtype = dtype_, .by_tensor = table_.data()};
  }
  Index bytes() const override { return 0; }

 private:
  const StoreContext& context_;
  DType dtype_;
  std::vector<void*> addresses_;
  DeviceArray<void*> table_;
};

/// `flat` holds the elements of the layout from `origin` on.
inline BlockArray block_array(TensorView flat, Index origin) {
  return {flat.data, flat.dtype, origin};
}

}  // namespace lockstep
