#include "model/hf/adapter.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "model/hf/config_fields.hpp"

namespace lockstep {
namespace {

/// Each release of `peft` adds variants, so all fields but the known ones must be off.
void require_plain_lora(const ConfigFields& fields) {
  const std::set<std::string> known{"auto_mapping",
                                    "base_model_name_or_path",
                                    "bias",
                                    "exclude_modules",
                                    "fan_in_fan_out",
                                    "inference_mode",
                                    "init_lora_weights",
                                    "layers_pattern",
                                    "layers_to_transform",
                                    "lora_alpha",
                                    "lora_dropout",
                                    "megatron_core",
                                    "peft_type",
                                    "peft_version",
                                    "qalora_group_size",
                                    "r",
                                    "revision",
                                    "target_modules",
                                    "task_type",
                                    "use_rslora"};
  fields.require_one_of("peft_type", {"LORA"});
  fields.require_one_of("task_type", {"CAUSAL_LM", nullptr});
  fields.require_one_of("bias", {"none"});
  // The other ways to start change the base's weights.
  fields.require_one_of("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
  for (const auto& [name, value] : fields.json().items()) {
    require(known.contains(name) || value.empty() || value == false,
            "{}: {} is {:.100}, and only plain LoRA is supported; merge the adapter in peft, with "
            "merge_and_unload()",
            fields.place(), name, value.dump());
  }
}

/// Row-major, with the rank as its first dimension.
std::vector<float> by_rank(const WeightFiles& weights, const std::string& module, char matrix) {
  const std::string name = lora_tensor_name(module, matrix);
  const Shape& shape = weights.entry_of(name).shape;
  std::vector<float> stored(element_count(shape));
  weights.read(name, 0, stored);
  if (matrix == 'A') return stored;
  std::vector<float> transposed(stored.size());
  for (Index i = 0; i < std::ssize(stored); ++i)
    transposed[i % shape[1] * shape[0] + i / shape[1]] = stored[i];
  return transposed;
}

}  // namespace

double as_typed(float rate) { return std::stod(fmt::format("{}", rate)); }

AdapterSettings parse_adapter_config(std::string_view text, const std::filesystem::path& source) {
  const Json json = parse_json_object(text, source, {.bytes = 16 << 20, .values = 1 << 20});
  const ConfigFields fields(json, source.string());
  require_plain_lora(fields);
  const auto word = [&](const char* name) {
    return fields.has(name) && json[name].is_string() ? json[name].get<std::string>() : "";
  };
  Lora lora{.rank = fields.extent("r", 8),
            .alpha = fields.number("lora_alpha", 8, FLT_MIN),
            .dropout = fields.rate("lora_dropout", 0)};
  // That divides by the root of the rank.
  if (fields.flag("use_rslora", false)) lora.alpha *= std::sqrt(static_cast<double>(lora.rank));
  const std::string revision = word("revision");
  return {lora, {word("base_model_name_or_path") + (revision.empty() ? "" : "@" + revision)}};
}

SmallFiles describe_adapter(const Lora& lora, const std::vector<LinearModule>& linears,
                            const BaseModel& base) {
  std::set<std::string> targets = lora.targets;
  for (const LinearModule& linear : linears) {
    if (lora.targets.empty()) targets.insert(linear.name.substr(linear.name.rfind('.') + 1));
  }
  const std::size_t at = base.name.starts_with('/') ? std::string::npos : base.name.find('@');
  const Json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"r", lora.rank},
      {"lora_alpha", lora.alpha},
      {"lora_dropout", as_typed(lora.dropout)},
      {"target_modules", targets},
      {"bias", "none"},
      {"fan_in_fan_out", linears.front().has_inputs_first},
      {"inference_mode", true},
      {"base_model_name_or_path", base.name.substr(0, at)},
      {"revision", at == std::string::npos ? Json() : Json(base.name.substr(at + 1))}};
  return {{kAdapterConfig, to_text(config, 2)}, {kBaseHashFile, base.hash + '\n'}};
}

Adapter::Adapter(const SmallFiles& files, const std::filesystem::path& place, WeightFiles tensors)
    : AdapterSettings(parse_adapter_config(files.at(kAdapterConfig), place / kAdapterConfig)),
      weights(std::move(tensors)) {
  if (const auto hash = files.find(kBaseHashFile); hash != files.end())
    base.hash = hash->second.substr(0, hash->second.find_first_of(" \r\n"));
  for (const auto& entry : weights.holders()) {
    const std::string& name = entry.first;
    const std::string rest = name.substr(std::min(kLoraPrefix.size(), name.size()));
    const std::string module = rest.substr(0, rest.rfind(".lora_"));
    require(name == lora_tensor_name(module, 'A') || name == lora_tensor_name(module, 'B'),
            "{} holds {}, which is no A or B of a linear layer", weights.path().string(), name);
    lora.targets.insert(module);
  }
  require(!lora.targets.empty(), "{} holds no tensor", weights.path().string());
}

Adapter Adapter::in_folder(const std::filesystem::path& folder) {
  SmallFiles files{{kAdapterConfig, read_small_file(folder / kAdapterConfig)}};
  if (is_there(folder / kBaseHashFile))
    files[kBaseHashFile] = read_small_file(folder / kBaseHashFile);
  return {files, folder, WeightFiles(folder / kAdapterWeights, {folder / kAdapterWeights})};
}

void Adapter::merge_into(const LinearModule& linear, Index first, std::span<float> values) const {
  if (!lora.targets.contains(linear.name)) return;
  const std::vector<float> of_rows =
      by_rank(weights, linear.name, linear.has_inputs_first ? 'A' : 'B');
  const std::vector<float> of_cols =
      by_rank(weights, linear.name, linear.has_inputs_first ? 'B' : 'A');
  const Index rows = std::ssize(of_rows) / lora.rank;
  const Index cols = std::ssize(of_cols) / lora.rank;
  const Range wanted{first, first + std::ssize(values)};
  std::vector<float> change;
  for (Index row = first / cols; row * cols < wanted.end; ++row) {
    change.assign(cols, 0);
    for (Index k = 0; k < lora.rank; ++k) {
      const float factor = of_rows[k * rows + row];
      const float* along = &of_cols[k * cols];
      for (Index col = 0; col < cols; ++col) change[col] += factor * along[col];
    }
    const Range part = intersect(wanted, {row * cols, (row + 1) * cols});
    for (Index i = part.begin; i < part.end; ++i)
      values[i - first] += lora.scale() * change[i - row * cols];
  }
}

}  // namespace lockstep
