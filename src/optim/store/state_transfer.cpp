#include "optim/store/state_transfer.hpp"

#include <algorithm>
#include <deque>
#include <vector>

#include "comm/activity.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

/// Elements of a tensor that are on their way at a time.
constexpr Index kTransferWindow = Index{1} << 24;

Range shifted(Range range, Index by) { return {range.begin + by, range.end + by}; }

bool has_state(const StateView& view, ParamId id) {
  return id >= 0 && !view.layout().tensors()[id].format.frozen();
}

void require_transferable(const StateView& from, const StateView& to,
                          std::span<const ParamId> sources) {
  require<OptionError>(from.stage() == to.stage() && from.layout().ranks() == to.layout().ranks(),
                       "`zero` and `shard_ranks` must be those of the earlier optimizer");
  require<MismatchError>(std::ssize(sources) == to.layout().tensor_count(),
                         "there are {} sources for {} parameters", sources.size(),
                         to.layout().tensor_count());
  for (ParamId id = 0; id < std::ssize(sources); ++id) {
    const TensorPlan& tensor = to.layout().tensors()[id];
    require<MismatchError>(sources[id] >= -1 && sources[id] < from.layout().tensor_count(),
                           "the earlier optimizer has no parameter {}", sources[id]);
    if (!has_state(from, sources[id]) || !has_state(to, id)) continue;
    const TensorPlan& source = from.layout().tensors()[sources[id]];
    require<MismatchError>(
        tensor.shape == source.shape && tensor.format.rule == source.format.rule &&
            tensor.format.weight_dtype == source.format.weight_dtype &&
            tensor.format.master == source.format.master,
        "{} cannot take the state of {}: they differ in shape, type or update rule", tensor.name,
        source.name);
  }
}

/// One side's array of state.
struct StateArray {
  const StateView& view;
  NamedState state;

  /// `run` counts from the tensor's first element.
  TensorView at(Range run) const { return view.view(state, shifted(run, first())); }
  Index first() const { return view.layout().elements_of(state.id).begin; }

  /// Calls visit(owner, part) for the parts of a run, in order. An owner is one of this rank's
  /// group.
  template <class Visit>
  void for_each_owner(Range run, const Visit& visit) const {
    const int rank = view.context().world.rank();
    const int group = rank - view.layout().owner_for(rank);
    for (const Piece& piece : view.layout().pieces_in(shifted(run, first()), run.size()))
      visit(view.holds(rank, piece) ? rank : group + piece.owner,
            shifted(piece.elements, -first()));
  }
};

void transfer_window(const StateArray& from, const StateArray& to, Range window) {
  const HostGroup& world = to.view.context().world;
  Stream& stream = to.view.context().stream;
  std::deque<std::vector<std::byte>> buffers;
  std::vector<HostGroup::Message> outgoing;
  std::vector<HostGroup::Message> incoming;
  std::vector<TensorView> destinations;
  from.for_each_owner(window, [&](int sender, Range held) {
    to.for_each_owner(held, [&](int receiver, Range run) {
      const Index bytes = run.size() * size_of(to.state.dtype);
      if (sender == world.rank() && receiver == sender) {
        stream.copy_now(to.at(run).data, from.at(run).data, bytes);
      } else if (sender == world.rank()) {
        outgoing.push_back({receiver, buffers.emplace_back(bytes).data(), bytes});
        stream.copy_now(outgoing.back().data, from.at(run).data, bytes);
      } else if (receiver == world.rank()) {
        incoming.push_back({sender, buffers.emplace_back(bytes).data(), bytes});
        destinations.push_back(to.at(run));
      }
    });
  });
  world.batch_send_recv(outgoing, incoming, "a transfer of state");
  for (std::size_t i = 0; i < incoming.size(); ++i)
    stream.copy_now(destinations[i].data, incoming[i].data, incoming[i].bytes);
  note_progress();
}

void transfer_tensor(const StateView& from, ParamId source, const StateView& to, ParamId id) {
  const std::vector<NamedState> olds = state_of(from.layout(), source);
  const Range whole{0, to.layout().elements_of(id).size()};
  for (const NamedState& state : state_of(to.layout(), id)) {
    if (to.is_weights(state)) continue;
    for (Index window = 0; window < ceil_div(whole.size(), kTransferWindow); ++window)
      transfer_window({from, olds[state.index]}, {to, state},
                      piece_of(whole, kTransferWindow, window));
  }
}

}  // namespace

void transfer_state(const StateView& from, const StateView& to, std::span<const ParamId> sources) {
  to.context().world.run_and_sync_errors([&] { require_transferable(from, to, sources); });
  const SlowWork slow("a transfer of state");
  to.reset();
  const std::vector<std::uint64_t> old_counts = from.counts().update_counts();
  const std::vector<double> old_norms = from.counts().usual_norms();
  std::vector<std::uint64_t> counts(sources.size());
  std::vector<double> norms(sources.size());
  bool trains_more = false;
  for (ParamId id = 0; id < std::ssize(sources); ++id) {
    if (!has_state(to, id)) continue;
    if (!has_state(from, sources[id])) {
      trains_more = true;
      continue;
    }
    transfer_tensor(from, sources[id], to, id);
    counts[id] = old_counts[sources[id]];
    norms[id] = old_norms[sources[id]];
  }
  to.counts().restore(from.counts().counters(), counts);
  // The norm of more gradients would pass for a spike.
  to.counts().restore_norms(trains_more ? NormHistory{} : from.counts().history(), norms);
}

}  // namespace lockstep
