#pragma once

#include <filesystem>
#include <string>

#include "model/hf/model_files.hpp"

// A checkpoint of `lockstep train` as a model. Its `extra` holds the small files of the exports.

namespace lockstep {

bool is_checkpoint(const std::filesystem::path& folder);

/// As a member of a JSON object, with a comma behind it.
std::string files_for_record(const SmallFiles& files);

/// With LoRA it has an adapter and no weights, which are its base's.
ModelFiles open_checkpoint_model(const std::string& folder);

}  // namespace lockstep
