#pragma once

#include <string_view>

#include "lockstep/options.hpp"

// Each throws OptionError for the first value that is out of range.

namespace lockstep {

inline double first_scale(const LossScaling& scaling) {
  return scaling.initial.value_or(scaling.dynamic ? 65536 : 1);
}

inline int zero_stage(const Options& options) {
  return options.zero.value_or(options.sharded ? 1 : 0);
}

/// Whether each micro-batch is reduced on its own, in a round.
inline bool has_rounds(const Options& options) {
  return options.reduction == Reduction::ordered || zero_stage(options) >= 2;
}

inline bool has_muon_settings(const Group& group) {
  return group.momentum || group.nesterov || group.muon_scaling;
}

/// Of a step's summed gradient.
inline Index term_count(const Options& options, int ranks) {
  return options.micro_batches > 0 ? options.micro_batches : ranks;
}

void validate(const AdamW& adamw, std::string_view group = {});
void validate(const Options& options);
void validate(const StepOptions& step, const Options& options);
void validate_gradient_scale(double scale);

}  // namespace lockstep
