#pragma once

#include "cli/console.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// What a job prints before its first step. Collective.
void introduce(const Console& console, const Runtime& runtime, const TrainPlan& plan,
               const ShardedAdamW& optimizer);

}  // namespace lockstep
