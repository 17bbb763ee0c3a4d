#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/device_array.hpp"
#include "optim/layout/param_layout.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// What the stores of all segments work with.
struct StoreContext : StepContext {
  const ParamLayout& layout;
  /// ZeRO-1.
  bool sharded;
  DeviceArray<Block> block_table{device, stream, layout.blocks()};
  /// Room for one bucket of the caller's memory on its way between ranks.
  Buffer staging{};
  /// Room for every rank's term of this rank's shard of one bucket.
  Buffer terms{};

  Blocks blocks(Range elements) const {
    const Range numbers = layout.blocks_in(elements);
    return {block_table.data() + numbers.begin, numbers.size()};
  }
  Range own_shard(Index bucket) const { return layout.shard(bucket, world.rank()); }
  /// The elements of a bucket that this rank updates.
  Range held(Index bucket) const { return sharded ? own_shard(bucket) : layout.bucket(bucket); }
  /// How many those are in a segment.
  Index held_size(const Segment& segment) const {
    return segment.elements.size() / (sharded ? world.size() : 1);
  }

  // Both are collective, and give zeros.
  Buffer allocate(Index bytes) const;
  Buffer allocate_for_collectives(Index bytes) const;
};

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
