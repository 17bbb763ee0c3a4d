#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "model/hf/model_source.hpp"
#include "train/data/mixture.hpp"
#include "train/train_settings.hpp"

namespace lockstep {

struct RunData {
  Mixture training;
  /// None; one; or one for each source.
  std::vector<Sequences> validation;
  /// All that those read.
  std::vector<std::shared_ptr<const Corpus>> corpora;

  /// Checkpoints hold it, so it must not change.
  std::string fingerprint() const;
};

/// The paths of each source: all of --data, or with --data-weights each of its arguments.
std::vector<std::vector<std::string>> paths_by_source(const TrainSettings& settings);

// Both are collective, and throw InputError on all ranks. Rank 0 alone opens every file.

RunData open_run_data(const TrainSettings& settings, const ModelSource& source, Index seq_len,
                      const HostGroup& world, const Notify& notify);
/// All of `data`, in its order. Of the settings it takes `data_format` and `packing` too.
Sequences open_evaluation_data(const TrainSettings& settings, const ModelSource& source,
                               Index seq_len, const HostGroup& world, const Notify& notify);

}  // namespace lockstep
