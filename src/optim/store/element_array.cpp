#include "optim/store/element_array.hpp"

namespace lockstep {
namespace {

std::vector<void*> addresses_of(const ParamLayout& layout, void* TensorPlan::* field) {
  std::vector<void*> addresses(layout.tensor_count());
  std::ranges::transform(layout.tensors(), addresses.begin(), field);
  return addresses;
}

Buffer zeroed(Buffer buffer, Stream& stream) {
  stream.zero(buffer.data(), buffer.bytes());
  return buffer;
}

}  // namespace

Buffer StoreContext::allocate(Index bytes) const {
  if (bytes == 0) return {};
  return zeroed(world.run_and_sync_errors([&] { return device.allocate(bytes); }), stream);
}

Buffer StoreContext::allocate_for_collectives(Index bytes) const {
  return bytes == 0 ? Buffer() : zeroed(communicator.allocate(bytes), stream);
}

TensorView FlatArray::flat(Range elements) const {
  const Index first =
      is_whole_ ? elements.begin - origin_ : layout_.offset_in_shards(elements.begin);
  return all_.elements({first, first + elements.size()});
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
