#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/catalog.hpp"
#include "checkpoint/manifest.hpp"
#include "optim/store/state_view.hpp"

namespace lockstep::checkpoint {

/// Writes and syncs the files in `folder`, and returns their entries in the manifest. Collective: a
/// failure to write on any rank is an Error on all.
///
/// Each file has one writer, since two hosts cannot safely write one file over NFS. All write at
/// once, in waves, and before each wave the owners of its elements send them over.
std::vector<Manifest::File> write_tensors(const StateView& view, const std::vector<FilePlan>& files,
                                          const std::filesystem::path& folder);

}  // namespace lockstep::checkpoint
