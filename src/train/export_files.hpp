#pragma once

#include "train/data/run_data.hpp"
#include "train/model_lookup.hpp"

namespace lockstep {

/// All of a model's folder and of an adapter's but their weights.
class ExportFiles {
 public:
  explicit ExportFiles(const VerifiedModel& model, DType dtype = DType::fp32);

  /// For a model with no tokenizer: takes the one that made the shards, if it is to be had, or else
  /// has the config say what the tokens were.
  void note_data(const RunData& data, const Notify& notify);

  SmallFiles of_model() const;
  SmallFiles of_adapter() const;
  /// For a checkpoint.
  SmallFiles of_both() const;

 private:
  std::string config_;
  SmallFiles companions_;
  /// Empty without LoRA.
  SmallFiles adapter_;
};

}  // namespace lockstep
