#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "lockstep/checkpoints.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// Under the options' own names, with the defaults filled in.
nlohmann::ordered_json settings_of(const TrainPlan& plan);

/// All that the ranks must agree on. They can differ where each host has files of its own.
std::vector<std::string> facts_of(const TrainPlan& plan);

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
