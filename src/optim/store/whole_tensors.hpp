#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "optim/store/state_view.hpp"

// Whole tensors, in fp32 on rank 0, into and out of the ranks' shards. `name` is a NamedState's.

namespace lockstep {

std::vector<float> download_floats(const StepContext& context, TensorView from);

/// Collective. Rank 0 gets the pieces in order, one at a time.
void read_in_pieces(const StateView& view, const NamedState& state,
                    const std::function<void(std::span<const float>)>& use);
/// Collective. Empty on any rank but 0.
std::vector<float> read_whole(const StateView& view, std::string_view name, ParamId id);
/// Not collective. Throws StateError if it is sharded.
std::vector<float> read_replica(const StateView& view, std::string_view name, ParamId id);
/// Collective, with rank 0's values. A master goes to every rank's weights too.
void write_whole(const StateView& view, std::string_view name, ParamId id,
                 std::span<const float> values);

using ShardFiller = std::function<void(ParamId id, Index first, std::span<float> values)>;
/// Of all tensors, what this rank loads. It does not communicate.
void fill_masters(const StateView& view, const ShardFiller& fill);

/// After the caller has changed a weight. A master that still rounds to it keeps its finer digits.
void take_masters_from_weight(const StateView& view, ParamId id);

}  // namespace lockstep
