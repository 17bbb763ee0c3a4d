#pragma once

#include <filesystem>

#include "checkpoint/manifest.hpp"
#include "lockstep/loaded.hpp"
#include "optim/store/state_view.hpp"

// What is behind ShardedAdamW's load(). `settings` are those that the optimizer has now.

namespace lockstep::checkpoint {

/// Fills the shards that each rank holds. The weights then have yet to be all-gathered.
Loaded load(const StateView& view, const std::filesystem::path& path, const Settings& settings);
/// The same for the masters alone.
void load_weights(const StateView& view, const std::filesystem::path& path);

}  // namespace lockstep::checkpoint
