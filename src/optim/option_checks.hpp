#pragma once

#include <string_view>

#include "lockstep/options.hpp"

// Each throws OptionError for the first value that is out of range.

namespace lockstep {

inline double first_scale(const LossScaling& scaling) {
  return scaling.initial.value_or(scaling.dynamic ? 65536 : 1);
}

void validate(const AdamW& adamw, std::string_view group = {});
void validate(const Options& options);
void validate(const StepOptions& step, const Options& options);
void validate_gradient_scale(double scale);

}  // namespace lockstep
