#pragma once

#include <optional>
#include <string>

#include "cli/console.hpp"
#include "cli/run_record.hpp"
#include "train/run_folder.hpp"

namespace lockstep {

/// A run with its folder, from the first step or a checkpoint to the summary. All is collective.
class TrainingJob {
 public:
  /// --time-limit goes by `clock`.
  TrainingJob(const World& ranks, const TrainPlan& plan, const Console& console, Stopwatch clock);

  RunTotals train();
  /// Writes the model and the summary, and returns the summary.
  std::string conclude(const RunTotals& totals);

 private:
  Checkpoints open_checkpoints(const World& ranks);
  void resume();
  void save(const RunTotals& totals);
  bool is_out_of_time() const;
  std::string_view cause_of_stop(const RunTotals& totals) const;

  const Runtime& runtime_;
  const HostGroup& world_;
  const TrainPlan& plan_;
  const TrainSettings& settings_;
  const Console& console_;
  Stopwatch clock_;
  RunRecord record_;
  Trainer trainer_;
  Checkpoints checkpoints_;
  std::optional<RunFolder> folder_;
  Index first_step_ = 0;
  Index keep_ = settings_.keep.value_or(2);
};

}  // namespace lockstep
