#pragma once

#include <optional>
#include <string>

#include "cli/console.hpp"
#include "cli/run_record.hpp"
#include "cli/summary.hpp"
#include "train/run_folder.hpp"

namespace lockstep {

/// A run with its folder, from the first step or a checkpoint to the summary. All is collective.
class TrainingJob {
 public:
  /// `options` go into the checkpoints. --time-limit goes by `clock`.
  TrainingJob(const World& ranks, const TrainPlan& plan, const GivenOptions& options,
              const Console& console, Stopwatch clock);

  /// Trains, writes the model and the summary, and returns the summary. Throws if the run diverges.
  std::string run();

 private:
  RunTotals train();
  std::string conclude(const RunTotals& totals);

  Checkpoints open_checkpoints(const World& ranks);
  void resume();
  void start();
  void take_up(const Resumed& resumed);

  bool wants_stop() const;
  void save(const RunTotals& totals);
  void write_checkpoint(const RunTotals& totals, bool is_sound, bool waits);
  void require_folder_in_place() const;
  /// Tells the launcher too that a restart would do harm.
  void require_data_unchanged(const RunTotals& totals);
  bool is_sane(double loss) const;

  Ending ending_of(const RunTotals& totals) const;
  /// Why the weights are not fit for an export; or nothing.
  std::string find_divergence(const RunTotals& totals, bool is_finished);
  std::string way_back() const;

  const Runtime& runtime_;
  const HostGroup& world_;
  const TrainPlan& plan_;
  const TrainSettings& settings_;
  const Console& console_;
  Stopwatch clock_;
  RunRecord record_;
  Trainer trainer_;
  RunTotals start_;
  RunRecord::Retention retention_;
  Checkpoints checkpoints_;
  std::optional<RunFolder> folder_;
  /// That of the newest checkpoint in --out.
  Index saved_step_ = 0;
};

}  // namespace lockstep
