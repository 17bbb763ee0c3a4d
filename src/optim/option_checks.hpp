#pragma once

#include <string_view>

#include "lockstep/options.hpp"

// Each throws OptionError for the first value that is out of range.

namespace lockstep {

void validate(const AdamW& adamw, std::string_view group = {});
void validate(const Options& options);
void validate(const StepOptions& step, const Options& options);
void validate_gradient_scale(double scale);

}  // namespace lockstep
