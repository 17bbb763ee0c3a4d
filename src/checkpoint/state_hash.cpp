#include "checkpoint/state_hash.hpp"

#include <fmt/format.h>

#include <array>
#include <cstdint>

#include "comm/activity.hpp"
#include "core/hasher.hpp"
#include "optim/store/whole_tensors.hpp"

namespace lockstep::checkpoint {
namespace {

/// The two halves of a hash, each of which wraps on its own.
using HashSum = std::array<std::uint64_t, 2>;

void add_blocks(const StateView& view, const NamedState& state, Range elements, HashSum& sum) {
  constexpr Index kAtOnce = 256 * kBlockSize;
  const std::string name = fmt::format("{}/{}", state.name, view.layout().tensors()[state.id].name);
  Hasher hasher;
  for (Index start = elements.begin / kAtOnce * kAtOnce; start < elements.end; start += kAtOnce) {
    const Range run = intersect(elements, {start, start + kAtOnce});
    const std::vector<float> values = download_floats(view.context(), view.view(state, run));
    for (Index first = run.begin; first < run.end; first = round_up(first + 1, kBlockSize)) {
      const Index offset = first - view.layout().elements_of(state.id).begin;
      hasher.add(name.data(), std::ssize(name));
      hasher.add(&offset, sizeof offset);
      hasher.add(&values[first - run.begin],
                 bytes_of<float>(std::min(run.end, round_up(first + 1, kBlockSize)) - first));
      const std::string digits = hasher.finish();
      for (const std::size_t half : {0, 1})
        sum[half] += std::stoull(digits.substr(16 * half, 16), nullptr, 16);
    }
    note_progress();
  }
}

}  // namespace

std::string hash_in_order(const StateView& view, std::span<const ParamId> order) {
  Hasher hasher;
  for (const ParamId id : order) {
    for (const NamedState& state : state_of(view.layout(), id)) {
      read_in_pieces(view, state, [&](std::span<const float> values) {
        hasher.add(values.data(), bytes_of<float>(std::ssize(values)));
      });
    }
  }
  return hasher.finish();
}

std::string hash_by_blocks(const StateView& view, std::span<const ParamId> order) {
  const HostGroup& world = view.context().world;
  const ParamLayout& layout = view.layout();
  HashSum own{};
  for (const ParamId id : world.rank() < layout.ranks() ? order : order.first(0)) {
    for (const Piece& piece : layout.pieces_of(id, layout.elements_of(id).size(), world.rank())) {
      for (const NamedState& state : state_of(layout, id))
        add_blocks(view, state, piece.elements, own);
    }
  }
  HashSum sum{};
  for (const HashSum& part : world.all_gather(own)) sum = {sum[0] + part[0], sum[1] + part[1]};
  return fmt::format("{:016x}{:016x}", sum[0], sum[1]);
}

std::string state_hash(const StateView& view, std::span<const ParamId> order) {
  constexpr Index kLargestInOrder = 16'000'000'000;
  const SlowWork slow("the state's hash");
  Index parameters = 0;
  for (const ParamId id : order) parameters += view.layout().elements_of(id).size();
  if (parameters > kLargestInOrder) return hash_by_blocks(view, order);
  return view.context().world.broadcast(hash_in_order(view, order));
}

}  // namespace lockstep::checkpoint
