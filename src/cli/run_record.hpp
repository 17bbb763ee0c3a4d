#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "cli/command_line.hpp"
#include "lockstep/checkpoints.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// Under the options' own names, with the defaults filled in.
nlohmann::ordered_json settings_of(const TrainPlan& plan);

/// All that the ranks must agree on. They can differ where each host has files of its own.
std::vector<std::string> facts_of(const TrainPlan& plan);

/// Throws InputError if it has none. It has not been verified.
std::string record_of(const std::filesystem::path& checkpoint);
/// Throws InputError, which asks for --data, if the record is empty or has no options.
GivenOptions options_in(const std::string& record);

/// The record in the newest of a run's checkpoints that has a readable one, or nothing. It has not
/// been verified.
std::string newest_record_in(const std::string& run);

/// Throws InputError if that record is of another optimizer.
void require_same_optimizer(const std::string& text, const TrainSettings& settings);

/// The micro-batch of that record, if it was for the same step on the same ranks. The default
/// follows the memory that is free, and a resumed run must not.
std::optional<Index> micro_batch_to_keep(const std::string& record, const TrainSettings& settings,
                                         const Runtime& runtime);

/// Of that record, or of none.
Progression progression_in(const std::string& record);

/// What `lockstep train` keeps in a checkpoint's extra bytes: where the run stands, and all that
/// bears on its result.
class RunRecord {
 public:
  /// Which checkpoints stay, and which is to be trusted.
  struct Retention {
    Index keep = 2;
    Index keep_every = 0;
    /// The newest whose weights gave a sane loss: a name in the run's folder, an absolute path, or
    /// nothing.
    std::string sound_checkpoint{};
  };

  struct Past {
    RunTotals totals;
    Retention retention;
  };

  RunRecord(const Runtime& runtime, const TrainPlan& plan, const GivenOptions& options);

  std::string text(const RunTotals& totals, const Retention& retention) const;

  /// Tells `notify` of each setting that has changed. Throws InputError if the model has.
  /// The checkpoint has had so many `updates`.
  Past take_up(const Resumed& resumed, std::uint64_t updates, const Notify& notify) const;

 private:
  const TrainPlan& plan_;
  /// As JSON, all but the totals.
  std::string setup_;
  /// On rank 0. A tokenizer is too large to be parsed and printed for each checkpoint.
  std::string files_;
};

}  // namespace lockstep
