#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

/// Each path is a file, a folder or a glob. The last two give their files sorted by name, less
/// hidden ones. Throws InputError for one that gives none.
std::vector<std::filesystem::path> files_named_by(const std::vector<std::string>& paths);

}  // namespace lockstep
