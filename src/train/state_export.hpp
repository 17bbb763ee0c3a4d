#pragma once

#include <filesystem>
#include <string>

#include "comm/host_group.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "train/train_plan.hpp"

// Both calls are collective, and no rank holds a whole tensor for them.

namespace lockstep {

/// Writes the fp32 masters and the source's tokenizer as a Hugging Face folder, which appears whole
/// or not at all. In one that exists, it replaces the config and the weights, and leaves the rest,
/// which the user may have edited.
void export_model(const HostGroup& world, const ShardedAdamW& optimizer, const TrainPlan& plan,
                  const std::filesystem::path& folder);

/// On rank 0, the XXH3-128 of each tensor's masters, m and v in turn, unpadded.
std::string state_hash(const ShardedAdamW& optimizer, const TrainPlan& plan);

}  // namespace lockstep
