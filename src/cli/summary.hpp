#pragma once

#include <string>

#include "train/trainer.hpp"

namespace lockstep {

/// The text of summary.json, which is whole on rank 0 only. Collective.
std::string summarize(const Runtime& runtime, const TrainPlan& plan, const ShardedAdamW& optimizer,
                      const RunTotals& totals);

}  // namespace lockstep
