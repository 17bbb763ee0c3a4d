#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "io/event_file.hpp"
#include "train/trainer.hpp"

// What is logged of a step; docs/files.md defines it.

namespace lockstep {

/// What is the same in each of a run's steps.
struct StepConstants {
  /// By each rank.
  double bytes_sent = 0;
  /// What the model's arithmetic would take at the devices' peak rate, if that is known.
  std::optional<double> ideal_seconds;
  bool has_noise_scale = false;
};

nlohmann::ordered_json metrics_of(const StepRecord& record, const StepConstants& constants);
/// Those of step 0.
nlohmann::ordered_json metrics_at_start(const Validation& validation);

/// Each of their numbers, by its path.
EventFile::Scalars scalars_of(const nlohmann::ordered_json& metrics);

/// Adds up the parameters' gradient norms by block, and outside the blocks by module.
class LayerNorms {
 public:
  explicit LayerNorms(const std::vector<Parameter>& parameters);

  void append(const StepReport& report, EventFile::Scalars& scalars) const;

 private:
  std::vector<std::string> tags_;
  /// By parameter; -1 for a frozen one.
  std::vector<Index> layers_;
};

}  // namespace lockstep
