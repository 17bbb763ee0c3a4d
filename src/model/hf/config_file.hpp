#pragma once

#include <filesystem>
#include <string>

#include "model/model_config.hpp"

// config.json, as `transformers` reads and writes it.

namespace lockstep {

struct ConfigFile {
  ModelConfig config;
  bool asks_for_dropout = false;
  /// As JSON, the fields that bear on the result. Checkpoints hold them, so the names must stay.
  std::string deciding_fields;
  /// The file for an fp32 export. Fields that mean nothing here are carried along.
  std::string text;
};

/// Refuses, by name, any field whose value would call for another computation than ours.
ConfigFile read_config(const std::filesystem::path& path);

ConfigFile describe_gpt2(const ModelConfig& config);

}  // namespace lockstep
