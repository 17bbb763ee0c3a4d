#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/device_array.hpp"
#include "lockstep/options.hpp"
#include "optim/layout/param_layout.hpp"
#include "optim/step_context.hpp"

namespace lockstep {

/// What is kept for each element. Sums are the reduced gradients, where they do not replace this
/// rank's own.
enum class Role : std::uint8_t { weights, gradients, sums, master, m, v, v_max };

constexpr Role role_of(Quantity quantity) {
  return std::array{Role::master, Role::m, Role::v, Role::v_max}[static_cast<int>(quantity)];
}

/// Knows where every element lies: in the caller's memory, or in flat arrays that it owns and that
/// start as zeros. A range of elements that it is asked for lies within one segment, and for state
/// within one held range.
class TensorStore {
 public:
  /// Collective.
  TensorStore(const StepContext& context, const ParamLayout& layout, bool sharded,
              bool share_weights);

  // What the constructor will allocate.
  static Index bytes(const ParamLayout& layout, bool sharded);
  static Index staging_bytes(const ParamLayout& layout);
  /// What it did, apart from staging.
  Index bytes() const;
  /// Whether all ranks have one and the same copy of that bucket's weights, or of any.
  bool shares_weights_of(Index bucket) const {
    return is_common_[layout_.segment_at(layout_.bucket(bucket).begin)];
  }
  bool shares_weights() const { return std::ranges::count(is_common_, true) > 0; }

  /// The elements of a bucket whose state this rank holds.
  Range held(Index bucket) const;
  bool holds(int rank, const Piece& piece) const { return !sharded_ || rank == piece.owner; }

  /// Where there is no separate array, the gradients are the sums and the weights are the masters.
  Role source_of(Role role, const Format& format) const;
  /// Of the source. It is not given if there is none.
  TensorView view(Role role, ParamId id, Range elements) const;
  /// Of an array that the store owns.
  TensorView flat(Role role, Range elements) const;
  /// For kernels. It is empty if there is no such array.
  BlockArray array(Role role, Range elements) const;
  Blocks blocks(Range elements) const;
  Blocks trained_blocks() const { return {blocks_.data(), layout_.trained_block_count()}; }

  /// Room for a bucket of the caller's memory on its way between ranks.
  TensorView staging(DType dtype, Range bucket) const {
    return flat_view(staging_.data(), dtype, bucket.size());
  }

  /// Room for every rank's term of this rank's shard of a bucket.
  TensorView terms(DType dtype, Range bucket) const {
    return flat_view(terms_.data(), dtype, bucket.size());
  }

  bool has_lent_gradients() const { return has_lent_gradients_; }
  /// Where it lies from now on. At null, it counts as zeros.
  void lend_gradient(ParamId id, void* address);
  /// Makes a gradient count as zeros, without writing the caller's memory.
  void hide_gradient(ParamId id);
  /// The caller's gradients, with none hidden.
  BlockArray callers_gradients(DType dtype) const {
    return {.dtype = dtype, .by_tensor = gradient_addresses_.data()};
  }
  void show_all_gradients();

  /// Wherever it is kept.
  void zero(Role role);

 private:
  static constexpr int kRoles = 7;

  const Buffer& buffer(Role role, Index segment) const {
    return buffers_[segment][static_cast<int>(role)];
  }

  void* callers_address(Role role, ParamId id) const;

  StepContext context_;
  const ParamLayout& layout_;
  bool sharded_;
  DeviceArray<Block> blocks_;
  DeviceArray<void*> weight_addresses_;
  DeviceArray<void*> gradient_addresses_;
  /// The same, but null for those that are hidden.
  DeviceArray<void*> shown_gradients_;
  bool any_hidden_ = false;
  bool has_lent_gradients_;
  /// By tensor, on the host and on the device.
  std::vector<void*> lent_;
  DeviceArray<void*> lent_addresses_;
  /// By segment and role.
  std::vector<std::array<Buffer, kRoles>> buffers_;
  /// By segment.
  std::vector<bool> is_common_;
  Buffer staging_;
  Buffer terms_;
  StreamGuard guard_{context_.stream};
};

/// `flat` holds the elements of the layout from `origin` on.
inline BlockArray block_array(TensorView flat, Index origin) {
  return {flat.data, flat.dtype, origin};
}

}  // namespace lockstep
