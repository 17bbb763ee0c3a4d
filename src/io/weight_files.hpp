#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "io/safetensors.hpp"

namespace lockstep {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndex = "model.safetensors.index.json";

/// The tensors of a Hugging Face folder: of one file, or else of the shards that its index names.
class WeightFiles {
 public:
  using Holders = std::map<std::string, std::shared_ptr<const SafetensorsReader>>;

  /// False if the file, or the index, or any shard that it names, is missing.
  static bool are_in(const std::filesystem::path& folder);

  explicit WeightFiles(const std::filesystem::path& folder);

  /// The one file, or the index.
  const std::filesystem::path& path() const { return path_; }
  /// By the name of each tensor.
  const Holders& holders() const { return holders_; }
  const SafetensorsReader& holder_of(const std::string& tensor) const {
    return *holders_.at(tensor);
  }

 private:
  void open_shards();

  std::filesystem::path path_;
  Holders holders_;
};

}  // namespace lockstep
