#include "optim/store/whole_tensors.hpp"

#include <algorithm>

#include "comm/activity.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

constexpr Index kLongestPiece = Index{1} << 20;

NamedState state_named(const ParamLayout& layout, std::string_view name, ParamId id) {
  for (const NamedState& state : state_of(layout, id)) {
    if (state.name == name) return state;
  }
  const TensorPlan& tensor = layout.tensors()[id];
  require<StateError>(!tensor.format.frozen(), "{} is frozen, and has no moments", tensor.name);
  reject<StateError>("{} has no {}, since its update rule is {}", tensor.name, name,
                     tensor.format.rule->name());
}

void take_changed(const StepContext& context, TensorView weights, TensorView masters) {
  const Buffer space = context.device.allocate(weights.bytes());
  const StreamGuard guard(context.stream);
  context.ops.convert(masters, space.view(weights.dtype), context.stream);
  const std::vector<float> before = download_floats(context, space.view(weights.dtype));
  const std::vector<float> now = download_floats(context, weights);
  std::vector<float> values = download_floats(context, masters);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (now[i] != before[i]) values[i] = now[i];
  }
  context.stream.copy_now(masters.data, values.data(), masters.bytes());
}

}  // namespace

std::vector<float> download_floats(const StepContext& context, TensorView from) {
  const Buffer space =
      context.device.allocate(from.dtype == DType::fp32 ? 0 : bytes_of<float>(from.size()));
  if (from.dtype != DType::fp32) {
    context.ops.convert(from, space.view(DType::fp32), context.stream);
    from = space.view(DType::fp32);
  }
  return download(context.stream, from.as<float>(), from.size());
}

void read_in_pieces(const StateView& view, const NamedState& state,
                    const std::function<void(std::span<const float>)>& use) {
  const HostGroup& world = view.context().world;
  // A rank's own pieces are cut as rank 0 cuts them.
  const bool is_local = view.is_replicated(state);
  if (!world.is_root()) {
    if (is_local || world.rank() >= view.layout().ranks()) return;
    for (const Piece& piece : view.held_pieces(state.id, kLongestPiece)) {
      const std::vector<float> part =
          download_floats(view.context(), view.view(state, piece.elements));
      world.send(0, part.data(), bytes_of<float>(std::ssize(part)));
    }
    return;
  }
  std::vector<float> part;
  for (const Piece& piece : view.layout().pieces_of(state.id, kLongestPiece)) {
    if (is_local || piece.owner == 0) {
      part = download_floats(view.context(), view.view(state, piece.elements));
    } else {
      part.resize(piece.elements.size());
      world.receive(piece.owner, part.data(), bytes_of<float>(std::ssize(part)));
    }
    use(part);
    note_progress();
  }
}

std::vector<float> read_whole(const StateView& view, std::string_view name, ParamId id) {
  const NamedState state = state_named(view.layout(), name, id);
  std::vector<float> values;
  if (view.context().world.is_root()) values.reserve(view.layout().elements_of(id).size());
  read_in_pieces(view, state, [&](std::span<const float> part) {
    values.insert(values.end(), part.begin(), part.end());
  });
  return values;
}

std::vector<float> read_replica(const StateView& view, std::string_view name, ParamId id) {
  const NamedState state = state_named(view.layout(), name, id);
  require<StateError>(view.is_replicated(state), "{} of {} is sharded; use read() on all ranks",
                      state.description, view.layout().tensors()[id].name);
  std::vector<float> values;
  for (const Piece& piece : view.layout().pieces_of(id, kLongestPiece)) {
    const std::vector<float> part =
        download_floats(view.context(), view.view(state, piece.elements));
    values.insert(values.end(), part.begin(), part.end());
  }
  return values;
}

void fill_masters(const StateView& view, const ShardFiller& fill) {
  const StepContext& context = view.context();
  const ParamLayout& layout = view.layout();
  Index longest = 0;
  for (ParamId id = 0; id < layout.tensor_count(); ++id)
    longest = std::max(longest, layout.elements_of(id).size());
  const Buffer space = context.device.allocate(bytes_of<float>(std::min(longest, kLongestPiece)));
  const StreamGuard guard(context.stream);
  std::vector<float> part;
  for (ParamId id = 0; id < layout.tensor_count(); ++id) {
    const NamedState master = state_of(layout, id).front();
    for (const Piece& piece : view.pieces_to_load(id, kLongestPiece)) {
      const TensorView floats = flat_view(space.data(), DType::fp32, piece.elements.size());
      part.assign(floats.size(), 0);
      fill(id, piece.elements.begin - layout.elements_of(id).begin, part);
      context.stream.copy_now(floats.data, part.data(), floats.bytes());
      view.assign(master, piece.elements, floats);
      note_progress();
    }
  }
}

void write_whole(const StateView& view, std::string_view name, ParamId id,
                 std::span<const float> values) {
  const StepContext& context = view.context();
  const HostGroup& world = context.world;
  const Range whole = view.layout().elements_of(id);
  NamedState state{};
  const Buffer space = world.run_and_sync_errors([&] {
    state = state_named(view.layout(), name, id);
    const std::string& tensor = view.layout().tensors()[id].name;
    if (world.is_root()) {
      require<StateError>(std::ssize(values) == whole.size(), "{} has {} elements, not {}", tensor,
                          whole.size(), values.size());
      require<StateError>(
          state.may_be_negative || std::ranges::all_of(values, [](float v) { return v >= 0; }),
          "{} of {} cannot be negative or NaN", state.description, tensor);
    }
    return context.device.allocate(bytes_of<float>(std::min(whole.size(), kLongestPiece)));
  });

  const StreamGuard guard(context.stream);
  std::vector<float> part;
  for (const Piece& piece : view.layout().pieces_of(id, kLongestPiece)) {
    const TensorView floats = flat_view(space.data(), DType::fp32, piece.elements.size());
    part.resize(floats.size());
    if (world.is_root())
      std::copy_n(&values[piece.elements.begin - whole.begin], part.size(), part.begin());
    world.broadcast_bytes(part.data(), floats.bytes());
    context.stream.copy_now(floats.data, part.data(), floats.bytes());
    if (view.holds(world.rank(), piece)) {
      view.assign(state, piece.elements, floats);
    } else if (state.is_master() && view.has_whole_weights(id)) {
      context.ops.convert(floats, view.weights(id, piece.elements), context.stream);
    }
  }
  view.meet_if_weights_are_shared();
}

void take_masters_from_weight(const StateView& view, ParamId id) {
  const NamedState master = state_of(view.layout(), id).front();
  if (view.is_weights(master) || !view.has_whole_weights(id)) return;
  for (const Piece& piece : view.held_pieces(id, kLongestPiece)) {
    take_changed(view.context(), view.weights(id, piece.elements),
                 view.view(master, piece.elements));
  }
}

}  // namespace lockstep
