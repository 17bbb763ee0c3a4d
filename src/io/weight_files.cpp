#include "io/weight_files.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"

namespace lockstep {
namespace {

/// The name of each tensor's file.
std::map<std::string, std::string> weight_map_in(const std::filesystem::path& index) {
  const Json json = read_json_object(index, {kLongestHeader, kMostTensors});
  require(json.contains("weight_map") && json["weight_map"].is_object(), "{} has no weight_map",
          index.string());
  std::map<std::string, std::string> files;
  for (const auto& [tensor, file] : json["weight_map"].items()) {
    require(file.is_string() && file.get<std::string>().find('/') == std::string::npos,
            "{}: {} must map to the name of a file in the same folder", index.string(), tensor);
    files[tensor] = file;
  }
  return files;
}

void refuse_pickles(const std::filesystem::path& folder) {
  for (const char* pickle : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    require(!is_there(folder / pickle),
            "{} has its weights in a PyTorch pickle ({}); load it in transformers, and write "
            "safetensors with save_pretrained()",
            folder.string(), pickle);
  }
}

}  // namespace

bool WeightFiles::are_in(const std::filesystem::path& folder) {
  if (is_there(folder / kWeightsFile)) return true;
  if (!is_there(folder / kWeightsIndex)) refuse_pickles(folder);
  return is_there(folder / kWeightsIndex) &&
         std::ranges::all_of(weight_map_in(folder / kWeightsIndex),
                             [&](const auto& entry) { return is_there(folder / entry.second); });
}

WeightFiles::WeightFiles(const std::filesystem::path& folder) : path_(folder / kWeightsFile) {
  if (!is_there(path_) && is_there(folder / kWeightsIndex)) {
    path_ = folder / kWeightsIndex;
    open_shards();
    return;
  }
  if (!is_there(path_)) refuse_pickles(folder);
  const auto file = std::make_shared<const SafetensorsReader>(path_);
  for (const auto& entry : file->entries()) holders_[entry.first] = file;
}

WeightFiles::WeightFiles(std::filesystem::path path,
                         const std::vector<std::filesystem::path>& files, std::string prefix)
    : path_(std::move(path)), prefix_(std::move(prefix)) {
  for (const std::filesystem::path& name : files) {
    const auto file = std::make_shared<const SafetensorsReader>(name);
    for (const auto& entry : file->entries()) {
      if (entry.first.starts_with(prefix_)) holders_[entry.first.substr(prefix_.size())] = file;
    }
  }
}

void WeightFiles::read(const std::string& tensor, Index first, std::span<float> values) const {
  holder_of(tensor).read(prefix_ + tensor, first, values);
  const auto bad =
      std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (bad == values.end()) return;
  reject("{}: element {} of {} is {}", holder_of(tensor).path().string(),
         first + (bad - values.begin()), tensor, *bad);
}

void WeightFiles::open_shards() {
  Holders shards;
  for (const auto& [tensor, name] : weight_map_in(path_)) {
    auto& shard = shards[name];
    if (!shard) shard = std::make_shared<const SafetensorsReader>(path_.parent_path() / name);
    require(shard->entries().contains(tensor), "{} has no tensor {}, though {} says so",
            shard->path().string(), tensor, kWeightsIndex);
    holders_[tensor] = shard;
  }
  // `transformers` loads all that the shards hold, whether or not the index lists it.
  for (const auto& [name, shard] : shards) {
    for (const auto& entry : shard->entries()) holders_.try_emplace(entry.first, shard);
  }
}

}  // namespace lockstep
