#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "train/trainer.hpp"

namespace lockstep {

/// How a job ends.
struct Ending {
  /// Empty for a run that is finished.
  std::string_view stopped_by{};
  /// The job is about to be killed, and spends no time on an export or a hash.
  bool is_urgent = false;
  bool is_exported = false;
};

nlohmann::ordered_json versions();
/// Collective, as is the next.
nlohmann::ordered_json fast_paths_of(const Runtime& runtime, DType dtype);
/// The same for people: "bias-epilogue, fused-attention (off: as asked)".
std::string describe_fast_paths(const Runtime& runtime, DType dtype);
/// An entry for each rank.
nlohmann::ordered_json hardware_of(const Runtime& runtime);

/// The text of summary.json, which is whole on rank 0 only. Collective.
std::string summarize(const Runtime& runtime, const TrainPlan& plan, const ShardedAdamW& optimizer,
                      const RunTotals& totals, const Ending& ending);

}  // namespace lockstep
