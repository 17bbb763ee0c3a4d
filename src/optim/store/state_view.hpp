#pragma once

#include <vector>

#include "optim/guard/step_counts.hpp"
#include "optim/store/storage.hpp"

namespace lockstep {

/// One named array of a parameter's state.
struct NamedState : StateSlot {
  ParamId id;
  /// 0 for the master, and then the update rule's slots.
  std::size_t index;

  bool is_master() const { return index == 0; }
};

/// The master, which is the weights themselves where it is no separate array, and then the update
/// rule's slots. It does not depend on the rank count or on where anything lives.
std::vector<NamedState> state_of(const ParamLayout& layout, ParamId id);

/// The optimizer's state as named shards: all that checkpoints, exports, hashes and checks know.
/// Views are in the order of the compute stream.
class StateView {
 public:
  StateView(const Storage& storage, StepCounts& counts) : storage_(storage), counts_(counts) {}

  const StepContext& context() const { return storage_.context(); }
  const ParamLayout& layout() const { return storage_.context().layout; }
  StepCounts& counts() const { return counts_; }
  int stage() const { return storage_.context().stage; }

  /// Whether that rank of the job updates the piece, and so holds all of its state.
  bool holds(int rank, const Piece& piece) const {
    return stage() == 0 || layout().owner_for(rank) == piece.owner;
  }
  /// Of a tensor, all that this rank holds.
  std::vector<Piece> held_pieces(ParamId id, Index longest) const;
  /// The same, but that rank 0 alone loads whole frozen weights, and then broadcasts them.
  std::vector<Piece> pieces_to_load(ParamId id, Index longest) const;
  bool has_whole_weights(ParamId id) const {
    return !has_sharded_weights(layout().tensors()[id].format, stage());
  }
  /// Whether it is no array apart from those.
  bool is_weights(const NamedState& state) const {
    return state.is_master() && !layout().tensors()[state.id].format.master &&
           has_whole_weights(state.id);
  }
  /// Whether every rank has all of it.
  bool is_replicated(const NamedState& state) const { return stage() == 0 || is_weights(state); }

  /// Of elements that this rank has.
  TensorView view(const NamedState& state, Range elements) const;
  /// With has_whole_weights().
  TensorView weights(ParamId id, Range elements) const { return storage_.weights(id, elements); }
  /// Converts `values` into view(). A master is rounded into this rank's whole weights too.
  void assign(const NamedState& state, Range elements, TensorView values) const;

  /// To before the first step, but for weights and masters.
  void reset() const;
  /// Collective. Afterwards no rank is at work on weights that all share, and rank 0 may change
  /// them.
  void meet_if_weights_are_shared() const;

 private:
  const Storage& storage_;
  StepCounts& counts_;
};

}  // namespace lockstep
