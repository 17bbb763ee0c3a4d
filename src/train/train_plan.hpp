#pragma once

#include <optional>
#include <vector>

#include "model/hf/model_source.hpp"
#include "runtime/runtime.hpp"
#include "train/data/run_data.hpp"
#include "train/export_files.hpp"
#include "train/train_settings.hpp"

namespace lockstep {

/// What the settings come to on so many ranks of some kind of device.
struct StepShape {
  Index seq_len;
  Index micro_batch;
  Options options;
};

/// `room` is what a rank has for a micro-batch, in bytes, if that is known. Throws InputError for
/// settings that cannot be. A budget in epochs gets no schedule, since that needs the data.
StepShape shape_step(const TrainSettings& settings, const ModelConfig& config, int ranks,
                     const WorkSizes& sizes, std::optional<double> room = std::nullopt);

void require_weights_to_adapt(const ModelSource& source);

inline ModelRequest model_request(const TrainSettings& settings) {
  return {settings.model, settings.tuning, settings.tokenizer, settings.base, settings.size};
}

/// Settings that have been checked, with every default filled in and the inputs open.
struct TrainPlan {
  TrainSettings settings;
  ModelSource source;
  BaseModel base;
  /// Whole on rank 0 only.
  ExportFiles exported;
  RunData data;
  Index micro_batch;
  /// What that would be with memory to spare.
  Index roomy_micro_batch;
  std::vector<Parameter> parameters;
  Options options;
  /// The most that a rank will need.
  MemoryNeed memory;

  Index steps() const { return options.schedule.steps; }
  /// Of a step, over all ranks.
  Index micro_batches() const { return ceil_div(settings.global_batch, micro_batch); }
  Index seq_len() const { return data.training.seq_len(); }
  Index tokens_per_step() const { return settings.global_batch * seq_len(); }
};

/// Collective. Throws InputError on all ranks, for whatever can be known to be wrong before the
/// run. Writes nothing.
TrainPlan plan_training(const TrainSettings& settings, const Runtime& runtime,
                        const Notify& notify);

}  // namespace lockstep
