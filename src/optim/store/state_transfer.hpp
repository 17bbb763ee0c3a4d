#pragma once

#include <span>

#include "optim/store/state_view.hpp"

namespace lockstep {

/// Collective. Copies the counts, and each tensor's state from that of its source, which is -1 for
/// none. The layouts may differ, so each element goes straight from its old owner to its new one.
void transfer_state(const StateView& from, const StateView& to, std::span<const ParamId> sources);

}  // namespace lockstep
