#include "model/hf/config_file.hpp"

#include "core/error.hpp"
#include "model/families/registry.hpp"

namespace lockstep {
namespace {

constexpr JsonLimits kConfigLimits{.bytes = 16 << 20, .values = 1 << 20};

/// The matrices alone, which is near enough for a limit.
double rough_parameter_count(const ModelConfig& config) {
  const Index table_rows =
      (config.tied_head ? 0 : config.vocabulary) + (config.rope ? 0 : config.context);
  return config.matrix_elements() + static_cast<double>(table_rows * config.width);
}

ConfigFile config_in(Json json, const std::string& file) {
  constexpr double kMostParameters = 0x1p40;
  const ConfigFields fields(json, file);
  require(json.contains("model_type"), "{} has no model_type, and so is no model's config", file);
  fields.require_one_of("model_type", model_types());
  fields.require_one_of("quantization_config", {nullptr});
  fields.require_one_of("auto_map", {nullptr, Json::object()});  // Code of the model's own.
  fields.require_one_of("pruned_heads", {nullptr, Json::object()});
  fields.require_one_of("add_cross_attention", {false});
  fields.require_one_of("transformers_weights", {nullptr, "model.safetensors"});
  fields.require_one_of("is_causal", {true, nullptr});

  const FamilyReading reading = family_named(json["model_type"].get<std::string>()).read(fields);
  require(rough_parameter_count(reading.config) <= kMostParameters,
          "{}: the model has {:.2g} parameters, and the limit is {:.2g}", file,
          rough_parameter_count(reading.config), kMostParameters);
  json.update(reading.for_export);
  json["dtype"] = json["torch_dtype"] = "float32";  // For transformers 5 and 4.
  return {reading.config, reading.dropout, to_text(reading.deciding), to_text(json, 2)};
}

}  // namespace

ConfigFile read_config(const std::filesystem::path& path) {
  return config_in(read_json_object(path, kConfigLimits), path.string());
}

ConfigFile parse_config(std::string_view text, const std::filesystem::path& source) {
  return config_in(parse_json_object(text, source, kConfigLimits), source.string());
}

std::string with_dtype(const std::string& text, DType dtype) {
  if (dtype == DType::fp32) return text;
  Json json = Json::parse(text);
  json["dtype"] = json["torch_dtype"] = dtype == DType::bf16 ? "bfloat16" : "float16";
  return to_text(json, 2);
}

ConfigFile describe_gpt2(const ModelConfig& config) {
  const Json end_of_text = config.vocabulary == ModelConfig{}.vocabulary ? Json(50256) : Json();
  return config_in({{"model_type", "gpt2"},
                    {"n_layer", config.layers},
                    {"n_head", config.heads},
                    {"n_embd", config.width},
                    {"n_inner", config.mlp_width},
                    {"n_positions", config.context},
                    {"vocab_size", config.vocabulary},
                    {"activation_function", "gelu_new"},
                    {"layer_norm_epsilon", config.norm_epsilon},
                    {"initializer_range", config.init_deviation},
                    {"tie_word_embeddings", config.tied_head},
                    {"attn_pdrop", 0.0},
                    {"embd_pdrop", 0.0},
                    {"resid_pdrop", 0.0},
                    {"bos_token_id", end_of_text},
                    {"eos_token_id", end_of_text}},
                   "a preset");
}

}  // namespace lockstep
