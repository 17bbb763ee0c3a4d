#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "train/trainer.hpp"

namespace lockstep {

nlohmann::ordered_json versions();
/// Collective, as is the next.
nlohmann::ordered_json fast_paths_of(const Runtime& runtime, DType dtype);
/// The same for people: "bias-epilogue, fused-attention (off: as asked)".
std::string describe_fast_paths(const Runtime& runtime, DType dtype);
/// An entry for each rank.
nlohmann::ordered_json hardware_of(const Runtime& runtime);

/// The text of summary.json, which is whole on rank 0 only. Collective.
std::string summarize(const Runtime& runtime, const TrainPlan& plan, const ShardedAdamW& optimizer,
                      const RunTotals& totals, std::string_view stopped_by);

}  // namespace lockstep
