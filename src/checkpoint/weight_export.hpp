#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"

namespace lockstep::checkpoint {

/// As `transformers` cuts tensors into files of at most `shard_bytes`. A larger one has a file of
/// its own.
std::vector<FilePlan> cut_into_shards(const std::vector<Item>& items, Index shard_bytes);
/// The text of the index of several such files.
std::string index_of(const std::vector<FilePlan>& files);
/// Those of the masters, in that order.
std::vector<FilePlan> plan_export(const ParamLayout& layout, std::span<const ParamId> order,
                                  Index shard_bytes);

/// Moves the draft's weights in place of any in `folder`, which at no moment loads as a mix of
/// both.
void replace_weights(const std::filesystem::path& draft, const std::filesystem::path& folder);

/// What is behind ShardedAdamW::export_weights().
void export_weights(const StateView& view, const std::filesystem::path& folder,
                    std::span<const ParamId> order, Index shard_bytes);

}  // namespace lockstep::checkpoint
