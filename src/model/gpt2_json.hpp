#pragma once

#include <filesystem>
#include <string>

#include "model/gpt2.hpp"

// GPT-2's config.json, as `transformers` reads and writes it.

namespace lockstep {

struct Gpt2ConfigFile {
  Gpt2Config config;
  bool asks_for_dropout = false;
  /// The file for an fp32 export. Fields that mean nothing here are carried along.
  std::string text;
};

/// Refuses, by name, any field whose value would call for another computation than ours.
Gpt2ConfigFile read_gpt2_config(const std::filesystem::path& path);
Gpt2ConfigFile describe_gpt2(const Gpt2Config& config);

}  // namespace lockstep
