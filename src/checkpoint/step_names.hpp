#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/types.hpp"

namespace lockstep::checkpoint {

/// "step-00000042"
std::string name_for(Index step);

/// Of the folder's entries that are named for a step and end in `suffix`, in ascending order.
std::vector<Index> steps_in(const std::filesystem::path& folder, std::string_view suffix = {});

}  // namespace lockstep::checkpoint
