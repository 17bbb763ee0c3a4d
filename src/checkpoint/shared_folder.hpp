#pragma once

#include <filesystem>

#include "comm/host_group.hpp"

namespace lockstep::checkpoint {

/// Makes the folder if need be, and proves that every rank sees that very one and may write in it.
/// Collective. Otherwise all throw InputError, and what was made is removed.
void make_shared_folder(const HostGroup& world, const std::filesystem::path& folder);

/// Without a slash at its end, so that it has a name and a parent.
std::filesystem::path tidy_path(const std::filesystem::path& path);

}  // namespace lockstep::checkpoint
