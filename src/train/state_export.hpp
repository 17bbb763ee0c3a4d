#pragma once

#include <string>

#include "comm/host_group.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "train/train_plan.hpp"

// Both calls are collective, and no rank holds a whole tensor for them.

namespace lockstep {

/// Writes the fp32 masters as the model/ of the run in --out. With LoRA they are its adapter/, and
/// model/ has them merged into the base.
void export_model(const HostGroup& world, const ShardedAdamW& optimizer, const TrainPlan& plan);

/// On rank 0, the XXH3-128 of each tensor's masters, m and v in turn, unpadded.
std::string state_hash(const ShardedAdamW& optimizer, const TrainPlan& plan);

}  // namespace lockstep
