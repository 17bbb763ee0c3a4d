#include "optim/store/stores.hpp"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

enum class Extent : std::uint8_t { none, callers, whole, shards };

Extent extent_of(Role role, const Format& format, bool sharded, int ranks) {
  if (role == Role::weights) return format.callers_weights ? Extent::callers : Extent::whole;
  if (format.frozen) return Extent::none;
  if (role == Role::gradients) return format.callers_gradients ? Extent::callers : Extent::whole;
  const bool has_sums = format.ordered || (format.callers_gradients && ranks > 1);
  if ((role == Role::sums && !has_sums) || (role == Role::master && !format.master) ||
      (role == Role::v_max && !format.amsgrad)) {
    return Extent::none;
  }
  return sharded ? Extent::shards : Extent::whole;
}

DType dtype_of(Role role, const Format& format) {
  if (role == Role::weights) return format.weight_dtype;
  return role == Role::gradients ? format.gradient_dtype : DType::fp32;
}

Index owned_bytes(Role role, const Segment& segment, bool sharded, int ranks) {
  const Index whole = segment.elements.size() * size_of(dtype_of(role, segment.format));
  switch (extent_of(role, segment.format, sharded, ranks)) {
    case Extent::whole: return whole;
    case Extent::shards: return whole / ranks;
    default: return 0;
  }
}

/// Room, in fp32, for the largest bucket whose format is `wanted`.
template <class Wanted>
Index bucket_bytes(const ParamLayout& layout, const Wanted& wanted) {
  Index most = 0;
  for (const auto& [format, elements, buckets] : layout.segments()) {
    if (wanted(format)) most = std::max(most, layout.bucket(buckets.begin).size());
  }
  return bytes_of<float>(most);
}

Index outgoing_bytes(const ParamLayout& layout) {
  return bucket_bytes(layout, [&](const Format& format) {
    return (layout.ranks() > 1 || format.ordered) &&
           (format.callers_weights || format.callers_gradients);
  });
}

Index terms_bytes(const ParamLayout& layout) {
  return bucket_bytes(layout, [](const Format& format) { return format.ordered; });
}

std::vector<void*> addresses_of(const ParamLayout& layout, void* TensorPlan::* field) {
  std::vector<void*> addresses(layout.tensor_count());
  std::ranges::transform(layout.tensors(), addresses.begin(), field);
  return addresses;
}

}  // namespace

TensorStore::TensorStore(const StepContext& context, const ParamLayout& layout, bool sharded,
                         bool share_weights)
    : context_(context),
      layout_(layout),
      sharded_(sharded),
      blocks_(context.device, context.stream, layout.blocks()),
      weight_addresses_(context.device, context.stream, addresses_of(layout, &TensorPlan::weights)),
      gradient_addresses_(context.device, context.stream,
                          addresses_of(layout, &TensorPlan::gradients)),
      shown_gradients_(context.device, context.stream,
                       addresses_of(layout, &TensorPlan::gradients)),
      has_lent_gradients_(std::ranges::any_of(
          layout.tensors(), [](const TensorPlan& plan) { return plan.format.lent_gradients; })),
      lent_(layout.tensor_count()),
      lent_addresses_(context.device, context.stream, lent_),
      buffers_(layout.segments().size()),
      is_common_(buffers_.size()) {
  const auto allocate = [&](Index bytes, bool travels) {
    if (bytes == 0) return Buffer();
    Buffer buffer =
        travels ? context.communicator.allocate(bytes)
                : context.world.run_and_sync_errors([&] { return context.device.allocate(bytes); });
    context.stream.zero(buffer.data(), bytes);
    return buffer;
  };
  for (std::size_t index = 0; index < buffers_.size(); ++index) {
    const Segment& segment = layout.segments()[index];
    for (int number = 0; number < kRoles; ++number) {
      const auto role = static_cast<Role>(number);
      const bool is_gathered = sharded ? role == Role::weights && !segment.format.frozen
                                       : role == Role::sums && segment.format.ordered;
      const Index bytes = owned_bytes(role, segment, sharded, layout.ranks());
      Buffer& buffer = buffers_[index][number];
      if (share_weights && sharded && is_gathered) {
        buffer = context.communicator.allocate_common(bytes);
        is_common_[index] = buffer.bytes() > 0;
      }
      if (buffer.bytes() == 0) buffer = allocate(bytes, is_gathered || role == Role::gradients);
    }
  }
  staging_ = allocate(outgoing_bytes(layout), true);
  terms_ = allocate(terms_bytes(layout), false);
  context.stream.synchronize();
}

Index TensorStore::bytes(const ParamLayout& layout, bool sharded) {
  Index total = 0;
  for (const Segment& segment : layout.segments()) {
    for (int role = 0; role < kRoles; ++role) {
      total += owned_bytes(static_cast<Role>(role), segment, sharded, layout.ranks());
    }
  }
  return total;
}

Index TensorStore::staging_bytes(const ParamLayout& layout) {
  return outgoing_bytes(layout) + terms_bytes(layout);
}

Index TensorStore::bytes() const {
  Index total = 0;
  for (const auto& roles : buffers_) {
    for (const Buffer& buffer : roles) total += buffer.bytes();
  }
  return total;
}

Range TensorStore::held(Index bucket) const {
  return sharded_ ? layout_.shard(bucket, context_.world.rank()) : layout_.bucket(bucket);
}

Role TensorStore::source_of(Role role, const Format& format) const {
  if (extent_of(role, format, sharded_, layout_.ranks()) != Extent::none) return role;
  if (role == Role::sums) return Role::gradients;
  return role == Role::master ? Role::weights : role;
}

void* TensorStore::callers_address(Role role, ParamId id) const {
  const TensorPlan& tensor = layout_.tensors()[id];
  if (role == Role::weights) return tensor.weights;
  return tensor.format.lent_gradients ? lent_[id] : tensor.gradients;
}

TensorView TensorStore::view(Role role, ParamId id, Range elements) const {
  const TensorPlan& tensor = layout_.tensors()[id];
  role = source_of(role, tensor.format);
  const DType dtype = dtype_of(role, tensor.format);
  const Extent extent = extent_of(role, tensor.format, sharded_, layout_.ranks());
  if (extent == Extent::none || elements.empty()) return {.dtype = dtype};
  if (extent != Extent::callers) return flat(role, elements);
  const Index begin = layout_.elements_of(id).begin;
  const TensorView whole{callers_address(role, id), dtype};
  if (whole.data == nullptr) return {.dtype = dtype};
  return whole.elements({elements.begin - begin, elements.end - begin});
}

TensorView TensorStore::flat(Role role, Range elements) const {
  const Index index = layout_.segment_at(elements.begin);
  const Segment& segment = layout_.segments()[index];
  const Index first = extent_of(role, segment.format, sharded_, layout_.ranks()) == Extent::shards
                          ? layout_.offset_in_shards(elements.begin)
                          : elements.begin - segment.elements.begin;
  return buffer(role, index)
      .view(dtype_of(role, segment.format))
      .elements({first, first + elements.size()});
}

BlockArray TensorStore::array(Role role, Range elements) const {
  const Format& format = layout_.format_at(elements.begin);
  switch (extent_of(role, format, sharded_, layout_.ranks())) {
    case Extent::none: return {};
    case Extent::callers: {
      const auto& gradients = format.lent_gradients ? lent_addresses_ : shown_gradients_;
      return {.dtype = dtype_of(role, format),
              .by_tensor = (role == Role::weights ? weight_addresses_ : gradients).data()};
    }
    default: return block_array(flat(role, elements), elements.begin);
  }
}

Blocks TensorStore::blocks(Range elements) const {
  const Range numbers = layout_.blocks_in(elements);
  return {blocks_.data() + numbers.begin, numbers.size()};
}

void TensorStore::lend_gradient(ParamId id, void* address) {
  // A caching allocator tends to give the last step's address again, which spares a launch.
  if (std::exchange(lent_[id], address) != address)
    context_.ops.store({address, lent_addresses_.data() + id}, context_.stream);
}

void TensorStore::hide_gradient(ParamId id) {
  const Format& format = layout_.tensors()[id].format;
  if (format.lent_gradients) {
    lend_gradient(id, nullptr);
  } else if (format.callers_gradients) {
    context_.stream.zero(static_cast<void*>(shown_gradients_.data() + id), sizeof(void*));
    any_hidden_ = true;
  } else {
    const TensorView stale = view(Role::gradients, id, layout_.elements_of(id));
    context_.stream.zero(stale.data, stale.bytes());
  }
}

void TensorStore::show_all_gradients() {
  if (!std::exchange(any_hidden_, false)) return;
  context_.stream.copy(static_cast<void*>(shown_gradients_.data()),
                       static_cast<void*>(gradient_addresses_.data()),
                       bytes_of<void*>(shown_gradients_.size()));
}

void TensorStore::zero(Role role) {
  for (Index index = 0; index < std::ssize(buffers_); ++index) {
    const auto& [format, elements, buckets] = layout_.segments()[index];
    context_.stream.zero(buffer(role, index).data(), buffer(role, index).bytes());
    if (role == Role::gradients && format.callers_gradients && !format.lent_gradients) {
      context_.ops.copy_blocks({blocks(elements), {}, callers_gradients(format.gradient_dtype)},
                               context_.stream);
    }
  }
}

}  // namespace lockstep
