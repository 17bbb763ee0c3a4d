#include "model/model_source.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.hpp"
#include "core/hasher.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

Gpt2ConfigFile config_of(const std::string& name) {
  if (const auto preset = gpt2_preset(name)) return describe_gpt2(*preset);
  require(is_there(name), "{} is not a preset ({}), a config file or a folder", name, kGpt2Presets);
  return read_gpt2_config(fs::is_directory(name) ? fs::path(name) / kConfigFile : fs::path(name));
}

/// The names that a parameter may be stored under.
std::vector<std::string> aliases_of(const std::string& name) {
  // The original files lack the prefix, and some savers keep only the head of the tied pair.
  std::vector<std::string> names{name, name.substr(name.find('.') + 1)};
  if (name.ends_with(".wte.weight")) names.emplace_back("lm_head.weight");
  return names;
}

bool is_attention_mask(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
}

}  // namespace

ModelSource::ModelSource(const std::string& name)
    : config_file_(config_of(name)), model_(build_gpt2(config())) {
  if (!gpt2_preset(name) && fs::is_directory(name)) open_weights(name);
}

void ModelSource::open_weights(const fs::path& folder) {
  if (!is_there(folder / kWeightsFile)) {
    for (const char* other : {"pytorch_model.bin", "model.safetensors.index.json"}) {
      require(!is_there(folder / other), "{} has {}, and only a single {} can be read",
              folder.string(), other, kWeightsFile);
    }
  }
  match_tensors(weights_.emplace(folder / kWeightsFile));
  has_tokenizer_ = is_there(folder / "tokenizer.json") || is_there(folder / "vocab.json");
}

void ModelSource::match_tensors(const SafetensorsReader& file) {
  const std::string path = file.path().string();
  const auto is_stored = [&](const std::string& name) { return file.entries().contains(name); };
  std::set<std::string> known;
  for (const ParamSpec& spec : model_.params.specs()) {
    const std::vector<std::string> aliases = aliases_of(spec.name);
    const auto stored = std::ranges::find_if(aliases, is_stored);
    require(stored != aliases.end(), "{} has no tensor {}", path, spec.name);
    const Shape& shape = file.entries().at(*stored).shape;
    require(shape == spec.shape, "{}: {} has shape {}, and {} calls for {}", path, *stored,
            format_shape(shape), kConfigFile, format_shape(spec.shape));
    stored_names_.push_back(*stored);
    known.insert(aliases.begin(), aliases.end());
  }
  for (const auto& [name, entry] : file.entries()) {
    require(known.contains(name) || is_attention_mask(name),
            "{} holds {}, for which {} has no place", path, name, kConfigFile);
  }
}

std::string ModelSource::fingerprint() const {
  constexpr Index kSampleLength = 1024;
  if (!weights_) return "none";
  std::map<std::string, std::string> stored_by_name;
  for (std::size_t id = 0; id < stored_names_.size(); ++id)
    stored_by_name[model_.params.specs()[id].name] = stored_names_[id];
  Hasher hasher;
  for (const auto& [name, stored] : stored_by_name) {
    const std::vector<float> values = weights_->read(stored, kSampleLength);
    hasher.add(values.data(), bytes_of<float>(std::ssize(values)));
  }
  return hasher.finish();
}

std::vector<float> ModelSource::values_of(ParamId id, const Random& random) const {
  if (!weights_) return model_.params.fresh_values(id, random);
  std::vector<float> values = weights_->read(stored_names_[id]);
  const auto bad =
      std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (bad != values.end()) {
    reject("{}: element {} of {} is {}", weights_->path().string(), bad - values.begin(),
           stored_names_[id], *bad);
  }
  return values;
}

}  // namespace lockstep
