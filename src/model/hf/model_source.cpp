#include "model/hf/model_source.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <set>

#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/hub_cache.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerSettings = "tokenizer_config.json";
constexpr std::array kTokenizerFiles{"tokenizer.json", "tokenizer.model", "vocab.json",
                                     kTokenizerSettings};
constexpr std::array kOtherCompanions{
    "merges.txt",          "added_tokens.json",  "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "generation_config.json"};

/// The names that a parameter may be stored under.
std::vector<std::string> aliases_of(const ParamSpec& spec) {
  if (spec.name == kHeadWeight) return {spec.name};
  // Some files lack the prefix, and some savers keep only the head of a tied pair.
  std::vector<std::string> names{spec.name, spec.name.substr(spec.name.find('.') + 1)};
  if (spec.uses > 1) names.emplace_back(kHeadWeight);
  return names;
}

/// transformers 5 writes two of a tokenizer's settings as 4 cannot read them, and reads either
/// form.
void make_portable(std::string& text, const fs::path& path) {
  Json settings = parse_json_object(text, path, {.bytes = 1 << 26, .values = 1 << 22});
  const bool has_list =
      settings.contains("extra_special_tokens") && settings["extra_special_tokens"].is_array();
  const bool has_new_class = settings.value("tokenizer_class", Json()) == "TokenizersBackend";
  if (has_list) {
    Json tokens = std::move(settings["extra_special_tokens"]);
    settings.erase("extra_special_tokens");
    settings["additional_special_tokens"] = std::move(tokens);
  }
  if (has_new_class) settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (has_list || has_new_class) text = to_text(settings, 2);
}

/// Old files hold these, though they follow from the config.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

}  // namespace

ModelSource::ModelSource(const std::string& name) : name_(name) {
  const std::optional<ModelConfig> preset = preset_named(name);
  std::error_code unreadable;  // Opening it will name the cause.
  if (preset || (is_there(name) && !fs::is_directory(name, unreadable))) {
    config_file_ = preset ? describe_gpt2(*preset) : read_config(name);
    model_ = build_model(config());
    return;
  }
  if (is_there(name)) {
    open_folder(name);
    return;
  }
  const std::string unknown =
      fmt::format("{} is not a preset ({}), a config file or a folder", name, kPresets);
  const std::optional<HubModel> hub = HubModel::named(name);
  if (!hub) throw InputError(unknown);
  const fs::path snapshot = hub->snapshot();
  require(!snapshot.empty() && is_there(snapshot / kConfigFile) && WeightFiles::are_in(snapshot),
          "{}, nor are its config and safetensors in {}; if it is on the Hugging Face Hub, "
          "download it with: {}",
          unknown, hub_cache().string(), hub->download_command());
  open_folder(snapshot);
}

void ModelSource::open_folder(const fs::path& folder) {
  constexpr Index kLargestCompanion = Index{1} << 30;
  config_file_ = read_config(folder / kConfigFile);
  model_ = build_model(config());
  match_tensors(weights_.emplace(folder));
  // They are read now, since the folder may be gone by the time of the export.
  const auto carry = [&](const char* name) {
    if (!is_there(folder / name)) return;
    const InputFile file(folder / name);
    require(file.size() <= kLargestCompanion, "{} is larger than 1 GiB", file.path().string());
    companions_[name] = file.read({0, file.size()});
  };
  std::ranges::for_each(kTokenizerFiles, carry);
  std::ranges::for_each(kOtherCompanions, carry);
  if (const auto settings = companions_.find(kTokenizerSettings); settings != companions_.end())
    make_portable(settings->second, folder / kTokenizerSettings);
}

void ModelSource::match_tensors(const WeightFiles& files) {
  const auto is_stored = [&](const std::string& name) { return files.holders().contains(name); };
  std::set<std::string> known;
  for (const ParamSpec& spec : model_.params.specs()) {
    std::vector<std::string> stored = aliases_of(spec);
    std::erase_if(stored, std::not_fn(is_stored));
    require(!stored.empty(), "{} has no tensor {}", files.path().string(), spec.name);
    for (const std::string& name : stored) {
      const SafetensorsReader& file = files.holder_of(name);
      const Shape& shape = file.entries().at(name).shape;
      require(shape == spec.shape, "{}: {} has shape {}, and {} calls for {}", file.path().string(),
              name, format_shape(shape), kConfigFile, format_shape(spec.shape));
      known.insert(name);
      if (name != stored.front())
        copies_.emplace_back(static_cast<ParamId>(stored_names_.size()), name);
    }
    stored_names_.push_back(stored.front());
  }
  for (const auto& [name, file] : files.holders()) {
    require(known.contains(name) || is_derived(name), "{} holds {}, for which {} has no place",
            file->path().string(), name, kConfigFile);
  }
}

Index ModelSource::parameter_count() const {
  Index count = 0;
  for (const ParamSpec& spec : model_.params.specs()) count += spec.size();
  return count;
}

bool ModelSource::has_tokenizer() const {
  return std::ranges::any_of(kTokenizerFiles,
                             [&](const char* name) { return companions_.contains(name); });
}

std::string ModelSource::fingerprint() const {
  constexpr Index kSampleLength = 1024;
  if (!weights_) return "none";
  std::map<std::string, std::string> stored_by_name;
  for (std::size_t id = 0; id < stored_names_.size(); ++id)
    stored_by_name[model_.params.specs()[id].name] = stored_names_[id];
  Hasher hasher;
  for (const auto& [name, stored] : stored_by_name) {
    const std::vector<float> values = weights_->holder_of(stored).read(stored, kSampleLength);
    hasher.add(values.data(), bytes_of<float>(std::ssize(values)));
  }
  return hasher.finish();
}

std::vector<float> ModelSource::values_of(ParamId id, const Random& random) const {
  std::vector<float> values(model_.params.specs()[id].size());
  fill(id, 0, values, random);
  return values;
}

void ModelSource::fill(ParamId id, Index first, std::span<float> values,
                       const Random& random) const {
  if (!weights_) return model_.params.fill_fresh(id, first, values, random);
  const SafetensorsReader& file = weights_->holder_of(stored_names_[id]);
  file.read(stored_names_[id], first, values);
  const auto bad =
      std::ranges::find_if_not(values, [](float value) { return std::isfinite(value); });
  if (bad != values.end()) {
    reject("{}: element {} of {} is {}", file.path().string(), first + (bad - values.begin()),
           stored_names_[id], *bad);
  }
  for (const auto& [original, name] : copies_) {
    if (original != id) continue;
    std::vector<float> copy(values.size());
    weights_->holder_of(name).read(name, first, copy);
    require(std::ranges::equal(copy, values),
            "{}: {} differs from {}, though they are one parameter{}",
            weights_->holder_of(name).path().string(), name, stored_names_[id],
            name == kHeadWeight ? "; set tie_word_embeddings to false" : "");
  }
}

}  // namespace lockstep
