#pragma once

#include <filesystem>
#include <string_view>

#include "checkpoint/manifest.hpp"
#include "lockstep/loaded.hpp"
#include "optim/store/state_view.hpp"

// What is behind ShardedAdamW's save() and load(). `settings` are those that the optimizer has now.

namespace lockstep::checkpoint {

void save(const StateView& view, const std::filesystem::path& path, const Settings& settings,
          std::string_view extra);

/// Fills the shards that each rank holds. The weights then have yet to be all-gathered.
Loaded load(const StateView& view, const std::filesystem::path& path, const Settings& settings);
/// The same for the masters alone.
void load_weights(const StateView& view, const std::filesystem::path& path);

}  // namespace lockstep::checkpoint
