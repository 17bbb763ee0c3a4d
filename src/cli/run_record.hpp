#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "lockstep/checkpoints.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// Under the options' own names, with the defaults filled in.
nlohmann::ordered_json settings_of(const TrainPlan& plan);

/// All that the ranks must agree on. They can differ where each host has files of its own.
std::vector<std::string> facts_of(const TrainPlan& plan);

/// The record in the newest of a run's checkpoints that has a readable one, or nothing. It has not
/// been verified.
std::string newest_record_in(const std::string& run);

/// Throws InputError if that record is of another optimizer.
void require_same_optimizer(const std::string& text, const TrainSettings& settings);

/// The micro-batch of that record, if it was for the same step on the same ranks. The default
/// follows the memory that is free, and a resumed run must not.
std::optional<Index> micro_batch_to_keep(const std::string& record, const TrainSettings& settings,
                                         const Runtime& runtime);

/// What `lockstep train` keeps in a checkpoint's extra bytes: where the run stands, and all that
/// bears on its result.
class RunRecord {
 public:
  struct Past {
    RunTotals totals;
    Index keep;
  };

  RunRecord(const Runtime& runtime, const TrainPlan& plan);

  std::string text(const RunTotals& totals, Index keep) const;

  /// Tells `notify` of each setting that has changed. Throws InputError if the model has.
  Past take_up(const Resumed& resumed, const Notify& notify) const;

 private:
  const TrainPlan& plan_;
  /// As JSON, all but the totals.
  std::string setup_;
};

}  // namespace lockstep
