#include "optim/adam_state.hpp"

#include "core/error.hpp"

namespace lockstep {
namespace {

constexpr Index kLongestPiece = Index{1} << 22;

Buffer zeroed_floats(const StepContext& context, Index count) {
  Buffer buffer = context.device.allocate(bytes_of<float>(count));
  context.stream.zero(buffer.data(), buffer.bytes());
  context.stream.synchronize();
  return buffer;
}

}  // namespace

AdamState::AdamState(const StepContext& context, const ParamLayout& layout, TensorView weights,
                     const StepOptions& options)
    : context_(context),
      layout_(layout),
      sharded_(options.sharded),
      weights_(weights),
      counters_(context.device, context.stream,
                {{.loss_scale = static_cast<float>(options.adamw.loss_scaling.initial)}}),
      update_counts_(context.device, context.stream,
                     std::vector<std::uint64_t>(layout.tensor_count())) {
  const Index count = held_count(layout, options);
  m_ = zeroed_floats(context, count);
  v_ = zeroed_floats(context, count);
  if (weights.dtype != DType::fp32) masters_ = zeroed_floats(context, count);
}

Range AdamState::held(Index bucket) const {
  return sharded_ ? layout_.shard(bucket, context_.world.rank()) : layout_.bucket(bucket);
}

TensorView AdamState::view(Quantity quantity, Range elements) const {
  if (quantity == Quantity::master && weights_.dtype == DType::fp32) {
    return weights_.elements(elements);
  }
  const Buffer& moments = quantity == Quantity::m ? m_ : v_;
  const Buffer& buffer = quantity == Quantity::master ? masters_ : moments;
  const Index offset = sharded_ ? layout_.offset_in_shards(elements.begin) : elements.begin;
  return flat_view(buffer.as<float>() + offset, DType::fp32, elements.size());
}

void AdamState::write(Quantity quantity, ParamId id, std::span<const float> values) {
  const Range whole = layout_.elements_of(id);
  require(std::ssize(values) == whole.size(), "{} has {} elements, not {}",
          layout_.tensors()[id].name, whole.size(), values.size());
  for (const Piece& piece : layout_.pieces_of(id, kLongestPiece)) {
    if (!holds(context_.world.rank(), piece)) continue;
    const TensorView to = view(quantity, piece.elements);
    context_.stream.copy_now(to.data, &values[piece.elements.begin - whole.begin], to.bytes());
  }
}

std::vector<float> AdamState::collect(Quantity quantity, ParamId id) const {
  const World& world = context_.world;
  const Range whole = layout_.elements_of(id);
  std::vector<float> values(world.is_root() ? whole.size() : 0);
  for (const Piece& piece : layout_.pieces_of(id, kLongestPiece)) {
    const int source = holds(0, piece) ? 0 : piece.owner;
    const TensorView from = view(quantity, piece.elements);
    if (world.is_root()) {
      float* to = &values[piece.elements.begin - whole.begin];
      if (source == 0) {
        context_.stream.copy_now(to, from.data, from.bytes());
      } else {
        world.receive(source, to, from.bytes());
      }
    } else if (world.rank() == source) {
      world.send(0, download(context_.stream, from.as<float>(), from.size()).data(), from.bytes());
    }
  }
  return values;
}

}  // namespace lockstep
