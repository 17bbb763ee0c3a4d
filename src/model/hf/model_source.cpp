#include "model/hf/model_source.hpp"

#include <algorithm>
#include <functional>
#include <set>

#include "core/error.hpp"
#include "core/hasher.hpp"
#include "model/hf/tuned_config.hpp"

namespace lockstep {
namespace {

/// The names that a parameter may be stored under.
std::vector<std::string> aliases_of(const ParamSpec& spec) {
  if (spec.name == kHeadWeight) return {spec.name};
  // Some files lack the prefix, and some savers keep only the head of a tied pair.
  std::vector<std::string> names{spec.name, spec.name.substr(spec.name.find('.') + 1)};
  if (spec.uses > 1) names.emplace_back(kHeadWeight);
  return names;
}

/// Old files hold these, though they follow from the config.
bool is_derived(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

void require_fit(const Adapter& adapter, const ParamList& params) {
  const std::string file = adapter.weights.path().string();
  std::set<std::string> unmatched = adapter.lora.targets;
  for (const LinearModule& linear : params.linears()) {
    if (unmatched.erase(linear.name) == 0) continue;
    Shape weight = params.specs()[linear.weight].shape;
    if (linear.has_inputs_first) std::swap(weight[0], weight[1]);
    for (const auto& [matrix, shape] : {std::pair('A', Shape{adapter.lora.rank, weight[1]}),
                                        std::pair('B', Shape{weight[0], adapter.lora.rank})}) {
      const std::string name = lora_tensor_name(linear.name, matrix);
      require(adapter.weights.holders().contains(name), "{} has no tensor {}", file, name);
      const Shape& stored = adapter.weights.entry_of(name).shape;
      require(stored == shape, "{}: {} has shape {}, and its rank and {} call for {}", file, name,
              format_shape(stored), adapter.base.name, format_shape(shape));
    }
  }
  if (unmatched.empty()) return;
  reject("{} adapts {}, which is no linear layer in the blocks of {}", file, *unmatched.begin(),
         adapter.base.name);
}

}  // namespace

ModelSource::ModelSource(ModelFiles files, const Tuning& tuning)
    : files_(std::move(files)),
      config_(tuned_config(files_, tuning)),
      model_(build_model(config_)) {
  if (files_.weights) match_tensors(*files_.weights);
  if (files_.adapter) require_fit(*files_.adapter, model_.params);
  require_targets_exist(tuning.lora_targets, model_.params.linears());
}

void ModelSource::match_tensors(const WeightFiles& files) {
  const auto is_stored = [&](const std::string& name) { return files.holders().contains(name); };
  std::set<std::string> known;
  for (const ParamSpec& spec : model_.params.specs()) {
    if (spec.name.starts_with(kLoraPrefix)) {
      stored_names_.emplace_back();
      continue;
    }
    std::vector<std::string> stored = aliases_of(spec);
    std::erase_if(stored, std::not_fn(is_stored));
    require(!stored.empty(), "{} has no tensor {}", files.path().string(), spec.name);
    for (const std::string& name : stored) {
      const SafetensorsReader& file = files.holder_of(name);
      const Shape& shape = files.entry_of(name).shape;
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

Index ModelSource::trained_parameter_count() const {
  Index count = 0;
  for (const ParamSpec& spec : model_.params.specs()) count += spec.frozen ? 0 : spec.size();
  return count;
}

std::vector<StoredBytes> ModelSource::stored_weights() const {
  if (!files_.weights) return {};
  std::map<std::string, std::string> stored_by_name;
  for (std::size_t id = 0; id < stored_names_.size(); ++id) {
    if (!stored_names_[id].empty())
      stored_by_name[model_.params.specs()[id].name] = stored_names_[id];
  }
  std::vector<StoredBytes> all;
  all.reserve(stored_by_name.size());
  for (const auto& [name, stored] : stored_by_name)
    all.push_back(
        {files_.weights->holder_of(stored).path(), files_.weights->entry_of(stored).bytes, stored});
  return all;
}

std::string ModelSource::fingerprint() const {
  constexpr Index kSampleLength = 1024;
  if (!files_.weights) return "none";
  Hasher hasher;
  const auto add = [&](const WeightFiles& files, const std::string& tensor) {
    const std::vector<float> values = files.sample_of(tensor, kSampleLength);
    hasher.add(values.data(), bytes_of<float>(std::ssize(values)));
  };
  for (const StoredBytes& stored : stored_weights()) add(*files_.weights, stored.tensor);
  if (files_.adapter) {
    for (const auto& entry : files_.adapter->weights.holders())
      add(files_.adapter->weights, entry.first);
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
  const std::optional<Adapter>& adapter = files_.adapter;
  if (!files_.weights || stored_names_[id].empty()) {
    if (adapter) return adapter->weights.read(model_.params.specs()[id].name, first, values);
    return model_.params.fill_fresh(id, first, values, random);
  }
  read_stored(*files_.weights, id, first, values);
  const std::vector<LinearModule>& linears = model_.params.linears();
  const auto linear = std::ranges::lower_bound(linears, id, {}, &LinearModule::weight);
  if (adapter && !config_.lora.is_on() && linear != linears.end() && linear->weight == id)
    adapter->merge_into(*linear, first, values);
}

void ModelSource::read_stored(const WeightFiles& files, ParamId id, Index first,
                              std::span<float> values) const {
  files.read(stored_names_[id], first, values);
  for (const auto& [original, name] : copies_) {
    if (original != id) continue;
    std::vector<float> copy(values.size());
    files.read(name, first, copy);
    require(std::ranges::equal(copy, values),
            "{}: {} differs from {}, though they are one parameter{}",
            files.holder_of(name).path().string(), name, stored_names_[id],
            name == kHeadWeight ? "; set tie_word_embeddings to false" : "");
  }
}

}  // namespace lockstep
