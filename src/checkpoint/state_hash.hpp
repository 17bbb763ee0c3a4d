#pragma once

#include <span>
#include <string>

#include "optim/store/state_view.hpp"

// Hashes of all state, in fp32. Both are collective, and give the same on any number of ranks.

namespace lockstep::checkpoint {

/// Of the tensors in that order, end to end. It all passes through rank 0, which alone has the
/// result.
std::string hash_in_order(const StateView& view, std::span<const ParamId> order);
/// The sum of the hashes of all blocks, each with its name and offset. Each owner hashes its own.
std::string hash_by_blocks(const StateView& view, std::span<const ParamId> order);

/// The first of those up to 16B parameters, and else the second.
std::string state_hash(const StateView& view, std::span<const ParamId> order);

}  // namespace lockstep::checkpoint
