#pragma once

#include "optim/store/state_view.hpp"

namespace lockstep {

/// Compares, by hash, all that every rank has a copy of: weights, counts, and the state too if it
/// is not sharded, or is replicated across groups. Collective: on a difference all ranks throw,
/// naming the tensor and the ranks.
void compare_replicas(const StateView& view);

}  // namespace lockstep
