#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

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
  /// The tensors of these files whose names start with `prefix`, by the rest of their names.
  WeightFiles(std::filesystem::path path, const std::vector<std::filesystem::path>& files,
              std::string prefix = {});

  /// The one file, or what lists them all.
  const std::filesystem::path& path() const { return path_; }
  /// By the name of each tensor.
  const Holders& holders() const { return holders_; }
  const SafetensorsReader& holder_of(const std::string& tensor) const {
    return *holders_.at(tensor);
  }
  const SafetensorsReader::Entry& entry_of(const std::string& tensor) const {
    return holder_of(tensor).entries().at(prefix_ + tensor);
  }
  /// From element `first` on. They must be finite.
  void read(const std::string& tensor, Index first, std::span<float> values) const;
  /// The first `most`, whatever they are.
  std::vector<float> sample_of(const std::string& tensor, Index most) const {
    return holder_of(tensor).read(prefix_ + tensor, most);
  }

 private:
  void open_shards();

  std::filesystem::path path_;
  std::string prefix_;
  Holders holders_;
};

}  // namespace lockstep
