#include "optim/store/state_view.hpp"

namespace lockstep {

std::vector<NamedState> state_of(const ParamLayout& layout, ParamId id) {
  const Format& format = layout.tensors()[id].format;
  const StateSlot master{"master", "the master weight",
                         format.master ? DType::fp32 : format.weight_dtype};
  std::vector<NamedState> states{{master, id, 0}};
  if (format.frozen()) return states;
  for (const StateSlot& slot : format.rule->slots()) states.push_back({slot, id, states.size()});
  return states;
}

TensorView StateView::view(const NamedState& state, Range elements) const {
  if (elements.empty()) return {.dtype = state.dtype};
  if (is_weights(state)) return weights(state.id, elements);
  const SegmentStores& stores = storage_.of_tensor(state.id);
  return (state.is_master() ? stores.master : stores.slots[state.index - 1])->flat(elements);
}

void StateView::assign(const NamedState& state, Range elements, TensorView values) const {
  context().ops.convert(values, view(state, elements), context().stream);
  if (state.is_master() && !is_weights(state))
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
