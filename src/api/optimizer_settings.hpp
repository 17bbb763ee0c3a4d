#pragma once

#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "lockstep/options.hpp"
#include "optim/layout/param_layout.hpp"

// An optimizer's set-up in words.

namespace lockstep {

/// All that the ranks must agree on.
std::vector<std::string> facts_of(const ParamLayout& layout, const Options& options);

/// All that bears on the result. Checkpoints store these words, so they must not change.
checkpoint::Settings settings_of(const ParamLayout& layout, const Options& options);

}  // namespace lockstep
