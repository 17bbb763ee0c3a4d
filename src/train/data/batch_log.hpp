#pragma once

#include <filesystem>
#include <string>

#include "train/trainer.hpp"

namespace lockstep {

/// Each job of a run adds a line to this file, from which the batches of its steps follow.
inline constexpr const char* kBatchLogFile = "batches.jsonl";

/// For a job that starts at `start`.
std::string batch_log_line(const TrainPlan& plan, const RunTotals& start);

struct LoggedBatch {
  Mixture data;
  Range positions;
};

/// Opens the run's data again. Throws InputError if that is no longer what it was.
LoggedBatch batch_of_step(const std::filesystem::path& run, Index step);

}  // namespace lockstep
