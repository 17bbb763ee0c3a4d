#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/phase_clock.hpp"
#include "io/json.hpp"

namespace lockstep {

/// NaN unless `object` has such a number.
double number_in(const Json& object, const char* name);

/// What a run has written so far. A number that is absent or null is NaN.
struct RunLog {
  struct Step {
    double step, loss, val_loss, grad_norm, clip_factor, loss_scale, step_ms, tokens_per_s, mfu;
    bool skipped;
    PhaseSeconds phases;
    double lr, noise_scale;
    // So far. Seconds are those of the steps alone.
    double tokens, flops, seconds;
  };

  /// Throws InputError.
  explicit RunLog(const std::filesystem::path& folder);

  /// Less the first two steps, if there are more: those warm up, and have the reference check.
  double steady_median(double Step::* field) const;
  PhaseSeconds steady_mean_phases() const;

  /// The last validation loss of a run that has ended with one.
  double final_loss() const { return number_in(summary, "val_loss"); }
  /// Its last loss is not finite, or well above its first.
  bool has_diverged() const;

  std::string name;
  std::vector<Step> steps;
  /// Empty until the run has ended.
  Json summary = Json::object();
  /// As far as they are known.
  Json settings = Json::object();
};

}  // namespace lockstep
