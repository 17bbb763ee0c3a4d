#pragma once

#include <optional>
#include <vector>

#include "model/hf/model_source.hpp"
#include "runtime/runtime.hpp"
#include "train/train_settings.hpp"
#include "train/windows.hpp"

namespace lockstep {

/// What the settings come to on so many ranks of some kind of device.
struct StepShape {
  Index seq_len;
  Index micro_batch;
  Options options;
};

/// `room` is what a rank has for a micro-batch, in bytes, if that is known. Throws InputError for
/// settings that cannot be.
StepShape shape_step(const TrainSettings& settings, const ModelConfig& config, int ranks,
                     const WorkSizes& sizes, std::optional<double> room = std::nullopt);

/// Settings that have been checked, with every default filled in and the inputs open.
struct TrainPlan {
  TrainSettings settings;
  ModelSource source;
  Windows training;
  std::optional<Windows> validation;
  Index micro_batch;
  /// What that would be with memory to spare.
  Index roomy_micro_batch;
  std::vector<Parameter> parameters;
  Options options;
  /// The most that a rank will need.
  MemoryNeed memory;

  /// Of a step, over all ranks.
  Index micro_batches() const { return ceil_div(settings.global_batch, micro_batch); }
  Index tokens_per_step() const { return settings.global_batch * training.seq_len(); }
};

/// Rank 0's Corpus::survey() of each, with which another rank need not open every file; or empty.
struct DataSurvey {
  std::string data;
  std::string val_data;
};

/// Throws InputError for whatever can be known to be wrong before the run. Writes nothing, and
/// does not communicate.
TrainPlan plan_training(const TrainSettings& settings, const Runtime& runtime, const Notify& notify,
                        const DataSurvey& survey = {});

/// The same, and collective. Rank 0 goes first, and alone opens every data file.
TrainPlan plan_on_all_ranks(const TrainSettings& settings, const Runtime& runtime,
                            const Notify& notify);

}  // namespace lockstep
