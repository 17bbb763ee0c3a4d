#include "optim/store/store_context.hpp"

namespace lockstep {
namespace {

Buffer zeroed(Buffer buffer, Stream& stream) {
  stream.zero(buffer.data(), buffer.bytes());
  return buffer;
}

}  // namespace

StoreContext::StoreContext(const StepContext& context, const ParamLayout& planned, int zero_stage)
    : StepContext(context),
      layout(planned),
      stage(zero_stage),
      table_(device, stream, list_blocks()) {}

std::vector<Block> StoreContext::list_blocks() {
  std::vector<Block> table;
  for (Index bucket = 0; bucket < layout.bucket_count(); ++bucket) {
    const Range whole = layout.bucket(bucket);
    const Format& format = layout.format_at(whole.begin);
    const bool is_flat = format.weights == Owner::optimizer && format.gradients == Owner::optimizer;
    const Range listed = is_flat ? held(bucket) : whole;
    table_shifts_.push_back(std::ssize(table) - layout.blocks_in(listed).begin);
    layout.append_blocks(listed, table);
  }
  return table;
}

Blocks StoreContext::blocks(Range elements) const {
  const Range numbers = layout.blocks_in(elements);
  if (numbers.empty()) return {table_.data(), 0};
  return {table_.data() + numbers.begin + table_shifts_[layout.bucket_at(elements.begin)],
          numbers.size()};
}

Buffer StoreContext::allocate(Index bytes) const {
  if (bytes == 0) return {};
  return zeroed(world.run_and_sync_errors([&] { return device.allocate(bytes); }), stream);
}

Buffer StoreContext::allocate_for_collectives(Index bytes) const {
  return bytes == 0 ? Buffer() : zeroed(communicator.allocate(bytes), stream);
}

}  // namespace lockstep
