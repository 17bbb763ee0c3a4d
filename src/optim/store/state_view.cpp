#include "optim/store/state_view.hpp"

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {
namespace {

constexpr Index kLongestPiece = Index{1} << 22;

}  // namespace

AdamState::AdamState(const StepContext& context, const ParamLayout& layout, TensorStore& store,
                     const LossScaling& scaling)
    : context_(context),
      layout_(layout),
      store_(store),
      first_counters_{.loss_scale = static_cast<float>(first_scale(scaling))},
      counters_(context.device, context.stream, {first_counters_}),
      update_counts_(context.device, context.stream,
                     std::vector<std::uint64_t>(layout.tensor_count())) {}

void AdamState::require_quantity(Quantity quantity, ParamId id) const {
  const TensorPlan& tensor = layout_.tensors()[id];
  require<StateError>(quantity <= Quantity::v_max, "there is no quantity number {}",
                      static_cast<int>(quantity));
  require<StateError>(quantity == Quantity::master || !tensor.format.frozen,
                      "{} is frozen, and has no moments", tensor.name);
  require<StateError>(quantity != Quantity::v_max || tensor.format.amsgrad,
                      "{} has no v_max, which is for AMSGrad", tensor.name);
}

void AdamState::write(Quantity quantity, ParamId id, std::span<const float> values) {
  const HostGroup& world = context_.world;
  const Range whole = layout_.elements_of(id);
  const Buffer space = world.run_and_sync_errors([&] {
    require_quantity(quantity, id);
    const std::string& name = layout_.tensors()[id].name;
    if (world.is_root()) {
      require<StateError>(std::ssize(values) == whole.size(), "{} has {} elements, not {}", name,
                          whole.size(), values.size());
      const bool is_square = quantity == Quantity::v || quantity == Quantity::v_max;
      require<StateError>(!is_square || std::ranges::all_of(values, [](float v) { return v >= 0; }),
                          "the second moment of {} cannot be negative or NaN", name);
    }
    return context_.device.allocate(bytes_of<float>(std::min(whole.size(), kLongestPiece)));
  });

  const StreamGuard guard(context_.stream);
  std::vector<float> part;
  for (const Piece& piece : layout_.pieces_of(id, kLongestPiece)) {
    const TensorView floats = flat_view(space.data(), DType::fp32, piece.elements.size());
    part.resize(floats.size());
    if (world.is_root())
      std::copy_n(&values[piece.elements.begin - whole.begin], part.size(), part.begin());
    world.broadcast_bytes(part.data(), floats.bytes());
    context_.stream.copy_now(floats.data, part.data(), floats.bytes());
    const auto put_in = [&](Role role) {
      context_.ops.convert(floats, store_.view(role, id, piece.elements), context_.stream);
    };
    if (store_.holds(world.rank(), piece)) put_in(role_of(quantity));
    if (quantity == Quantity::master) put_in(Role::weights);
  }
  meet_if_weights_are_shared();
}

void AdamState::meet_if_weights_are_shared() const {
  if (!store_.shares_weights()) return;
  context_.stream.synchronize();
  context_.world.barrier();
}

std::vector<float> AdamState::download_floats(TensorView from) const {
  const Buffer space =
      context_.device.allocate(from.dtype == DType::fp32 ? 0 : bytes_of<float>(from.size()));
  if (from.dtype != DType::fp32) {
    context_.ops.convert(from, space.view(DType::fp32), context_.stream);
    from = space.view(DType::fp32);
  }
  return download(context_.stream, from.as<float>(), from.size());
}

std::vector<float> AdamState::read(Quantity quantity, ParamId id) const {
  require_quantity(quantity, id);
  const HostGroup& world = context_.world;
  const Range whole = layout_.elements_of(id);
  std::vector<float> values(world.is_root() ? whole.size() : 0);
  for (const Piece& piece : layout_.pieces_of(id, kLongestPiece)) {
    const int source = store_.holds(0, piece) ? 0 : piece.owner;
    const Index bytes = bytes_of<float>(piece.elements.size());
    float* to = world.is_root() ? &values[piece.elements.begin - whole.begin] : nullptr;
    if (world.rank() == source) {
      const std::vector<float> part =
          download_floats(store_.view(role_of(quantity), id, piece.elements));
      world.is_root() ? static_cast<void>(std::ranges::copy(part, to))
                      : world.send(0, part.data(), bytes);
    } else if (world.is_root()) {
      world.receive(source, to, bytes);
    }
  }
  return values;
}

void AdamState::take_masters_from_weight(ParamId id) {
  if (!layout_.tensors()[id].format.master) return;
  for (const Piece& piece : layout_.pieces_of(id, kLongestPiece)) {
    if (!store_.holds(context_.world.rank(), piece)) continue;
    take_changed(store_.view(Role::weights, id, piece.elements),
                 store_.view(Role::master, id, piece.elements));
  }
}

void AdamState::take_masters_from_weights() {
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) take_masters_from_weight(id);
  meet_if_weights_are_shared();
}

void AdamState::take_changed(TensorView weights, TensorView masters) {
  const Buffer space = context_.device.allocate(weights.bytes());
  const StreamGuard guard(context_.stream);
  context_.ops.convert(masters, space.view(weights.dtype), context_.stream);
  const std::vector<float> before = download_floats(space.view(weights.dtype));
  const std::vector<float> now = download_floats(weights);
  std::vector<float> values = download_floats(masters);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (now[i] != before[i]) values[i] = now[i];
  }
  context_.stream.copy_now(masters.data, values.data(), masters.bytes());
}

void AdamState::reset() {
  for (const Role role : {Role::m, Role::v, Role::v_max}) store_.zero(role);
  restore(first_counters_, std::vector<std::uint64_t>(layout_.tensor_count()));
}

void AdamState::restore(const StepCounters& counters,
                        const std::vector<std::uint64_t>& update_counts) {
  counters_.upload(context_.stream, {counters});
  set_counts(counters.updates, update_counts);
}

void AdamState::set_counts(std::uint64_t updates, const std::vector<std::uint64_t>& update_counts) {
  context_.ops.store({updates, &counters_.data()->updates}, context_.stream);
  update_counts_.upload(context_.stream, update_counts);
  most_updates_ = updates;
  for (const std::uint64_t count : update_counts) most_updates_ = std::max(most_updates_, count);
}

void AdamState::reserve_update() {
  constexpr std::uint64_t kMost = std::numeric_limits<std::uint64_t>::max();
  if (most_updates_ == kMost) {
    // Skipped steps may have left the true counts below the bound.
    set_counts(counters_.download(context_.stream).front().updates,
               update_counts_.download(context_.stream));
  }
  if (most_updates_ == kMost) {
    throw StepOverflowError("the count of updates would overflow 64 bits", Reach::all_ranks);
  }
  ++most_updates_;
}

}  // namespace lockstep
