#pragma once

#include <filesystem>
#include <string_view>

#include "checkpoint/manifest.hpp"
#include "lockstep/loaded.hpp"
#include "optim/step_engine.hpp"

// What is behind ShardedAdamW's save() and load(). `settings` are those that the engine has now.

namespace lockstep::checkpoint {

void save(StepEngine& engine, const std::filesystem::path& path, const Settings& settings,
          std::string_view extra);

Loaded load(StepEngine& engine, const std::filesystem::path& path, const Settings& settings);

}  // namespace lockstep::checkpoint
