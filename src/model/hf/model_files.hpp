#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/hf/adapter.hpp"
#include "model/hf/config_file.hpp"

namespace lockstep {

inline constexpr const char* kConfigFile = "config.json";

/// Where a tensor lies.
struct StoredBytes {
  std::filesystem::path file;
  Range bytes;
  std::string tensor;
  /// If the file came with one.
  std::string checksum{};
};

/// What --model names, opened but not yet matched with each other.
struct ModelFiles {
  std::string name;
  ConfigFile config;
  /// With none, they are fresh.
  std::optional<WeightFiles> weights{};
  SmallFiles companions{};
  /// On top of those weights.
  std::optional<Adapter> adapter{};
  /// Those whose checksums have yet to be compared.
  std::vector<StoredBytes> unverified{};
  /// Whose tokenizer it has, if that is another's.
  std::string tokenizer_owner{};

  /// As lockstep-tokenize takes it.
  const std::string& tokenizer_name() const {
    return tokenizer_owner.empty() ? name : tokenizer_owner;
  }
};

/// A preset or a config.json; or a Hugging Face folder, by its path or its name in the cache. The
/// first of these that a name can be wins.
ModelFiles open_model_files(const std::string& name);

}  // namespace lockstep
