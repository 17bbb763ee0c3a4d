#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "comm/host_group.hpp"
#include "io/input_file.hpp"
#include "io/safetensors.hpp"
#include "optim/layout/param_layout.hpp"

namespace lockstep::checkpoint {

inline constexpr Index kLongestRead = Index{4} << 20;

using Entries = std::map<std::string, SafetensorsReader::Entry>;

struct Verified {
  Manifest manifest;
  std::string extra;
  /// By file; empty for one that this rank has no need of.
  std::vector<Entries> entries;
};

/// What of a checkpoint is to be loaded, and so must fit.
enum class Wanted : bool { all_state, weights };

std::string checksum_in(const InputFile& file, Range bytes);

/// Has the ranks check every byte of a checkpoint between them. Collective: all throw
/// CheckpointError if it is damaged, and StateError if it does not fit the layout's tensors.
Verified verify(const HostGroup& world, const std::filesystem::path& folder,
                const ParamLayout& layout, Wanted wanted,
                const std::function<bool(const Manifest::File&)>& is_needed);

}  // namespace lockstep::checkpoint
