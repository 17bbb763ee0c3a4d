#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "model/model_config.hpp"

// config.json, as `transformers` reads and writes it.

namespace lockstep {

struct ConfigFile {
  ModelConfig config;
  /// What it asks for.
  DropoutRates dropout;
  /// As JSON, the fields that bear on the result. Checkpoints hold them, so the names must stay.
  std::string deciding_fields;
  /// The file for an fp32 export. Fields that mean nothing here are carried along.
  std::string text;
};

/// Refuses, by name, any field whose value would call for another computation than ours.
ConfigFile read_config(const std::filesystem::path& path);

/// The same, for one that `source` holds.
ConfigFile parse_config(std::string_view text, const std::filesystem::path& source);

/// A field of Lockstep's own, in the config of a model that has no tokenizer: whether it was
/// trained on "bytes" or on "ids".
inline constexpr const char* kTokenKindField = "lockstep_tokens";

/// The text of a config, for weights of that type.
std::string with_dtype(const std::string& text, DType dtype);

ConfigFile describe_gpt2(const ModelConfig& config);

}  // namespace lockstep
