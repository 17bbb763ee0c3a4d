#include "core/param_access.hpp"

namespace lockstep {

TensorView ParamAccess::joined(TensorView front, TensorView next, ParamId id) const {
  if (!front.is_given()) return next;
  if (shape(id).size() == 1) return front.elements({0, front.size() + next.size()});
  return front.row_range({0, front.rows + next.rows});
}

WeightLease ParamAccess::acquire(ParamId first, int count) {
  WeightLease lease(*this, first);
  for (ParamId id = first; id < first + count; ++id) {
    const TensorView weight = lend_weight(id);
    ++lease.count_;
    lease.view_ = joined(lease.view_, weight, id);
  }
  return lease;
}

WeightLease ParamAccess::acquire(std::optional<ParamId> id) {
  return acquire(id.value_or(0), id ? 1 : 0);
}

GradientSlot ParamAccess::gradients(ParamId first, int count) {
  GradientSlot all;
  for (ParamId id = first; id < first + count; ++id) {
    const GradientSlot slot = gradient(id);
    all = {joined(all.view, slot.view, id), slot.accumulate};
  }
  return all;
}

}  // namespace lockstep
