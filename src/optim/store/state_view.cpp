#include "optim/store/state_view.hpp"

namespace lockstep {

std::vector<NamedState> state_of(const ParamLayout& layout, ParamId id) {
  const Format& format = layout.tensors()[id].format;
  const StateSlot master{"master", "the master weight", master_dtype(format)};
  std::vector<NamedState> states{{master, id, 0}};
  if (format.frozen()) return states;
  for (const StateSlot& slot : format.rule->slots()) states.push_back({slot, id, states.size()});
  return states;
}

TensorView StateView::view(const NamedState& state, Range elements) const {
  if (elements.empty()) return {.dtype = state.dtype};
  const SegmentStores& stores = storage_.of_tensor(state.id);
  if (!state.is_master()) return stores.slots[state.index - 1]->flat(elements);
  return stores.master ? stores.master->flat(elements)
                       : stores.weights->array().view(state.id, elements);
}

std::vector<Piece> StateView::held_pieces(ParamId id, Index longest) const {
  if (stage() == 0) return layout().pieces_of(id, longest);
  return layout().pieces_of(id, longest, layout().owner_for(context().world.rank()));
}

std::vector<Piece> StateView::pieces_to_load(ParamId id, Index longest) const {
  if (!layout().tensors()[id].format.frozen() || !has_whole_weights(id))
    return held_pieces(id, longest);
  return context().world.is_root() ? layout().pieces_of(id, longest) : std::vector<Piece>();
}

void StateView::assign(const NamedState& state, Range elements, TensorView values) const {
  context().ops.convert(values, view(state, elements), context().stream);
  if (state.is_master() && !is_weights(state) && has_whole_weights(state.id))
    context().ops.convert(values, weights(state.id, elements), context().stream);
}

void StateView::reset() const {
  for (const SegmentStores& stores : storage_.segments()) {
    for (const auto& slot : stores.slots) slot->zero(context().stream);
  }
  counts_.reset();
}

void StateView::meet_if_weights_are_shared() const {
  if (!storage_.shares_weights()) return;
  context().stream.synchronize();
  context().world.barrier();
}

}  // namespace lockstep
