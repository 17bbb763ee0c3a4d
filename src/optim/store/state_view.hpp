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

  /// Whether `rank` updates the piece, and so holds all of its state.
  bool holds(int rank, const Piece& piece) const { return !is_sharded() || rank == piece.owner; }
  /// Whether every rank has all of it.
  bool is_replicated(const NamedState& state) const { return !is_sharded() || is_weights(state); }
  bool is_weights(const NamedState& state) const {
    return state.is_master() && !layout().tensors()[state.id].format.master;
  }

  /// Of elements that this rank has.
  TensorView view(const NamedState& state, Range elements) const;
  TensorView weights(ParamId id, Range elements) const { return storage_.weights(id, elements); }
  /// Converts `values` into view(). A master is rounded into this rank's weights too.
  void assign(const NamedState& state, Range elements, TensorView values) const;

  /// To before the first step, but for weights and masters.
  void reset() const;
  /// Collective. Afterwards no rank is at work on weights that all share, and rank 0 may change
  /// them.
  void meet_if_weights_are_shared() const;

 private:
  bool is_sharded() const { return storage_.context().sharded; }

  const Storage& storage_;
  StepCounts& counts_;
};

}  // namespace lockstep
