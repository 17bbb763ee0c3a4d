#include <algorithm>
#include <cfloat>

#include "core/error.hpp"
#include "model/hf/config_fields.hpp"

namespace lockstep {
namespace {

/// As transformers 5 writes `rope_parameters`.
Json json_of(const Rope& rope) {
  Json json = {{"rope_type", "default"}, {"rope_theta", rope.theta}};
  if (rope.scaling != Rope::Scaling::none)
    json.update({{"rope_type", "linear"}, {"factor", rope.factor}});
  if (rope.scaling == Rope::Scaling::llama3) {
    json.update({{"rope_type", "llama3"},
                 {"low_freq_factor", rope.low_freq_factor},
                 {"high_freq_factor", rope.high_freq_factor},
                 {"original_max_position_embeddings", rope.original_context}});
  }
  return json;
}

/// From `rope_scaling` or `rope_parameters`, over what the top of the file says.
Rope rope_in(const ConfigFields& top, const char* name, double theta, Index context) {
  const Json json = top.has(name) ? top.json()[name] : Json::object();
  require(json.is_object(), "{}: {} must be an object or null", top.place(), name);
  const ConfigFields fields(json, fmt::format("{}: {}", top.place(), name));
  const char* type_field = json.contains("rope_type") ? "rope_type" : "type";
  fields.require_one_of(type_field, {"default", "linear", "llama3"});
  const std::string type = json.value(type_field, "default");
  fields.require_one_of("type", {type});
  fields.require_one_of("partial_rotary_factor", {1, nullptr});

  Rope rope{.theta = fields.number("rope_theta", theta, 1)};
  if (type != "default") {
    rope.scaling = type == "linear" ? Rope::Scaling::linear : Rope::Scaling::llama3;
    rope.factor = fields.number("factor", nullptr, 1e-3);
  }
  if (type == "llama3") {
    rope.low_freq_factor = fields.number("low_freq_factor", nullptr, FLT_MIN);
    rope.high_freq_factor = fields.number("high_freq_factor", nullptr, FLT_MIN);
    rope.original_context = fields.extent("original_max_position_embeddings", context);
    require(rope.high_freq_factor > rope.low_freq_factor,
            "{}: high_freq_factor must exceed low_freq_factor", fields.place());
    top.require_one_of("original_max_position_embeddings", {rope.original_context, nullptr});
  }
  const Json used = json_of(rope);
  for (const auto& [key, value] : json.items()) {
    require(
        used.contains(key) || value.is_null() || key == "type" || key == "partial_rotary_factor",
        "{}: {} is not supported for the type {}", fields.place(), key, type);
  }
  return rope;
}

/// transformers 4 reads `rope_theta` and `rope_scaling`, and 5 `rope_parameters` too.
Rope read_rope(const ConfigFields& fields, Index context) {
  const bool has_theta = fields.has("rope_theta");
  const double theta = has_theta ? fields.number("rope_theta", nullptr, 1) : Rope().theta;
  const char* name = fields.has("rope_parameters") ? "rope_parameters" : "rope_scaling";
  const Rope rope = rope_in(fields, name, theta, context);
  require(!has_theta || rope.theta == theta, "{}: rope_theta is {}, and {} in {}", fields.place(),
          theta, rope.theta, name);
  require(
      !fields.has("rope_scaling") || rope_in(fields, "rope_scaling", rope.theta, context) == rope,
      "{}: rope_scaling and rope_parameters disagree; remove the wrong one", fields.place());
  return rope;
}

void require_full_attention(const ConfigFields& fields, const ModelConfig& config, bool is_qwen) {
  if (fields.has("layer_types")) {
    const Json& types = fields.json()["layer_types"];
    const auto is_full = [](const Json& type) { return type == "full_attention"; };
    require(std::all_of(types.begin(), types.end(), is_full),  // NOLINT(modernize-use-ranges)
            "{}: layer_types may hold only \"full_attention\"", fields.place());
  } else if (is_qwen && fields.has("use_sliding_window") &&
             fields.flag("use_sliding_window", false)) {
    require(fields.whole("max_window_layers", 28, 0, ConfigFields::kLargestExtent) >= config.layers,
            "{}: use_sliding_window is true, and only false is supported", fields.place());
  }
}

Token padding_token_of(const ConfigFields& fields, Index vocabulary) {
  if (!fields.has("pad_token_id")) return -1;
  // PyTorch counts a negative one from the end.
  const Index id = fields.whole("pad_token_id", nullptr, -vocabulary, vocabulary - 1);
  return static_cast<Token>(id < 0 ? vocabulary + id : id);
}

ModelConfig llama_config(const ConfigFields& fields, bool is_qwen) {
  ModelConfig config{.family = Family::llama,
                     .layers = fields.whole("num_hidden_layers", 32, 1, ConfigFields::kMostLayers),
                     .heads = fields.extent("num_attention_heads", 32),
                     .width = fields.extent("hidden_size", 4096),
                     .context = fields.extent("max_position_embeddings", is_qwen ? 32768 : 2048),
                     .vocabulary = fields.extent("vocab_size", is_qwen ? 151936 : 32000),
                     .mlp_width = fields.extent("intermediate_size", is_qwen ? 22016 : 11008),
                     .norm_epsilon = fields.number("rms_norm_eps", 1e-6, FLT_MIN),
                     .init_deviation = fields.number("initializer_range", 0.02, 0),
                     .tied_head = fields.flag("tie_word_embeddings", false),
                     .qkv_bias = is_qwen || fields.flag("attention_bias", false),
                     .output_bias = !is_qwen && fields.flag("attention_bias", false),
                     .mlp_bias = !is_qwen && fields.flag("mlp_bias", false)};
  if (fields.has("num_key_value_heads") ||
      (is_qwen && !fields.json().contains("num_key_value_heads")))
    config.kv_heads = fields.extent("num_key_value_heads", 32);
  if (fields.has("head_dim")) config.head_size = fields.extent("head_dim", nullptr);
  config.padding_token = padding_token_of(fields, config.vocabulary);
  config.rope = read_rope(fields, config.context);

  require(config.heads % config.kv_heads == 0,
          "{}: num_attention_heads {} is not a multiple of num_key_value_heads {}", fields.place(),
          config.heads, config.kv_heads);
  require(
      config.head_size > 0 && config.head_size % 2 == 0,
      "{}: head_dim, or else hidden_size / num_attention_heads, must be even and not 0, but is {}",
      fields.place(), config.head_size);
  require(config.heads * config.head_size <= ConfigFields::kLargestExtent,
          "{}: num_attention_heads times head_dim must be at most {}", fields.place(),
          ConfigFields::kLargestExtent);
  return config;
}

}  // namespace

FamilyReading read_llama(const ConfigFields& fields) {
  const Json& type = fields.json()["model_type"];
  const bool is_qwen = type == "qwen2";
  fields.require_one_of("hidden_act", {"silu", "swish"});
  fields.require_one_of("partial_rotary_factor", {1, nullptr});
  fields.require_one_of("rope_interleaved", {false, nullptr});
  const ModelConfig config = llama_config(fields, is_qwen);
  require_full_attention(fields, config, is_qwen);

  Json scaling = json_of(config.rope);
  scaling.erase("rope_theta");
  return {
      .config = config,
      .asks_for_dropout =
          fields.has("attention_dropout") && fields.number("attention_dropout", 0, 0) > 0,
      .deciding = {{"model_type", type},
                   {"num_hidden_layers", config.layers},
                   {"num_attention_heads", config.heads},
                   {"num_key_value_heads", config.kv_heads},
                   {"head_dim", config.head_size},
                   {"hidden_size", config.width},
                   {"intermediate_size", config.mlp_width},
                   {"vocab_size", config.vocabulary},
                   {"rms_norm_eps", config.norm_epsilon},
                   {"pad_token_id", config.padding_token < 0 ? Json() : Json(config.padding_token)},
                   {"rope_parameters", json_of(config.rope)}},
      .for_export = {
          {"architectures", Json::array({is_qwen ? "Qwen2ForCausalLM" : "LlamaForCausalLM"})},
          {"rope_theta", config.rope.theta},
          {"rope_scaling", config.rope.scaling == Rope::Scaling::none ? Json() : scaling},
          {"rope_parameters", json_of(config.rope)}}};
}

}  // namespace lockstep
