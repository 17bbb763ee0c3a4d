#include "optim/store/element_array.hpp"

#include <algorithm>

namespace lockstep {
namespace {

std::vector<void*> addresses_of(const ParamLayout& layout, void* TensorPlan::* field) {
  std::vector<void*> addresses(layout.tensor_count());
  std::ranges::transform(layout.tensors(), addresses.begin(), field);
  return addresses;
}

}  // namespace

TensorView FlatArray::flat(Range elements) const {
  const Index first =
      is_whole_ ? elements.begin - origin_ : layout_.offset_in_shards(elements.begin);
  return all_.elements({first, first + elements.size()});
}

std::map<Index, Index> PooledArray::slot_sizes(const ParamLayout& layout, const Segment& segment) {
  std::map<Index, Index> sizes;
  for (Index bucket = segment.buckets.begin; bucket < segment.buckets.end; ++bucket) {
    Index& size = sizes[layout.unit_of(bucket).slot];
    size = std::max(size, layout.bucket(bucket).size());
  }
  return sizes;
}

PooledArray::PooledArray(const StoreContext& context, const Segment& segment, DType dtype)
    : layout_(context.layout), dtype_(dtype) {
  for (const auto& [slot, size] : slot_sizes(layout_, segment))
    slots_[slot] = {context.allocate_for_collectives(size * size_of(dtype)),
                    context.device.create_event()};
}

TensorView PooledArray::flat(Range elements) const {
  const Index bucket = layout_.bucket_at(elements.begin);
  const Index first = elements.begin - layout_.bucket(bucket).begin;
  return slots_.at(layout_.unit_of(bucket).slot)
      .buffer.view(dtype_)
      .elements({first, first + elements.size()});
}

ExternalArray::ExternalArray(const StoreContext& context, DType dtype, void* TensorPlan::* address)
    : context_(context),
      dtype_(dtype),
      addresses_(addresses_of(context.layout, address)),
      table_(context.device, context.stream, addresses_) {}

void ExternalArray::move(ParamId id, void* address) {
  // A caching allocator tends to give the last step's address again, which spares a launch.
  if (std::exchange(addresses_[id], address) != address)
    context_.ops.store({address, table_.data() + id}, context_.stream);
}

TensorView ExternalArray::stage(Range bucket, Range part, DType dtype, Stream& stream) const {
  const TensorView staged = flat_view(context_.staging.data(), dtype, bucket.size());
  context_.ops.copy_blocks({context_.blocks(part), blocks(part), block_array(staged, bucket.begin)},
                           stream);
  return staged;
}

void ExternalArray::unstage(TensorView staged, Range bucket, Range part, Stream& stream) const {
  context_.ops.copy_blocks(
      {context_.blocks(part), block_array(staged, bucket.begin), blocks(part), true}, stream);
}

TensorView ExternalArray::view(ParamId id, Range elements) const {
  const TensorView whole{addresses_[id], dtype_};
  const Index begin = context_.layout.elements_of(id).begin;
  return whole.is_given() ? whole.elements({elements.begin - begin, elements.end - begin}) : whole;
}

}  // namespace lockstep
