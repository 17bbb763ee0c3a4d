#pragma once

#include <set>
#include <string>
#include <vector>

#include "model/hf/model_files.hpp"

namespace lockstep {

// Both throw OptionError.

/// The files' config, with the dropout and the LoRA that the options come to.
ModelConfig tuned_config(const ModelFiles& files, const Tuning& tuning);

/// For a target that selects nothing, the error lists those that would.
void require_targets_exist(const std::set<std::string>& targets,
                           const std::vector<LinearModule>& linears);

}  // namespace lockstep
