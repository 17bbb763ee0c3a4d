#include "model/families/llama.hpp"

#include <algorithm>
#include <cfloat>
#include <memory>
#include <string>

#include "core/error.hpp"
#include "model/hf/rope_fields.hpp"
#include "model/layers/attention.hpp"
#include "model/layers/layers.hpp"
#include "model/layers/linear.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep {
namespace {

Token padding_token_of(const ConfigFields& fields, Index vocabulary) {
  if (!fields.has("pad_token_id")) return -1;
  // PyTorch counts a negative one from the end.
  const Index id = fields.whole("pad_token_id", nullptr, -vocabulary, vocabulary - 1);
  return static_cast<Token>(id < 0 ? vocabulary + id : id);
}

ModelConfig llama_config(const ConfigFields& fields, const LlamaDialect& dialect) {
  ModelConfig config{.model_type = dialect.model_type,
                     .layers = fields.whole("num_hidden_layers", 32, 1, ConfigFields::kMostLayers),
                     .heads = fields.extent("num_attention_heads", 32),
                     .width = fields.extent("hidden_size", 4096),
                     .context = fields.extent("max_position_embeddings", dialect.context),
                     .vocabulary = fields.extent("vocab_size", dialect.vocabulary),
                     .mlp_width = fields.extent("intermediate_size", dialect.mlp_width),
                     .norm_epsilon = fields.number("rms_norm_eps", 1e-6, FLT_MIN),
                     .init_deviation = fields.number("initializer_range", 0.02, 0),
                     .tied_head = fields.flag("tie_word_embeddings", false),
                     .gated_mlp = true};
  if (!fields.json().contains("num_key_value_heads"))
    config.kv_heads = dialect.kv_heads.value_or(config.heads);
  if (fields.has("num_key_value_heads"))
    config.kv_heads = fields.extent("num_key_value_heads", nullptr);
  config.head_size = dialect.head_size.value_or(config.head_size);
  if (fields.has("head_dim")) config.head_size = fields.extent("head_dim", nullptr);
  config.padding_token = padding_token_of(fields, config.vocabulary);
  const Rope rope = read_rope(fields, config.context);
  config.rope = rope;
  // People turn YaRN on for a longer context, and leave max_position_embeddings as it was.
  const double stretched = std::min<double>(
      rope.factor * static_cast<double>(rope.original_context), ConfigFields::kLargestExtent);
  if (rope.scaling == Rope::Scaling::yarn)
    config.context = std::max(config.context, static_cast<Index>(stretched));
  config.windows = dialect.read_windows != nullptr ? dialect.read_windows(fields, config.layers)
                                                   : windows_by_layer(fields, config.layers, 0, 0);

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

FamilyReading read_llama(const ConfigFields& fields) {
  FamilyReading reading =
      read_llama_dialect(fields, {"llama", "LlamaForCausalLM", 2048, 32000, 11008});
  reading.config.qkv_bias = reading.config.output_bias = fields.flag("attention_bias", false);
  reading.config.mlp_bias = fields.flag("mlp_bias", false);
  return reading;
}

}  // namespace

std::vector<Index> windows_by_layer(const ConfigFields& fields, Index layers, Index window,
                                    Index first_sliding) {
  std::vector<Index> windows(layers);
  if (!fields.has("layer_types")) {
    std::fill(windows.begin() + std::min(first_sliding, layers), windows.end(), window);
  } else {
    Index layer = 0;
    for (const Json& type : fields.json()["layer_types"]) {
      const bool slides = type == "sliding_attention" && window > 0;
      require(slides || type == "full_attention",
              "{}: layer_types may hold only \"full_attention\"{}", fields.place(),
              window > 0 ? " and \"sliding_attention\"" : ", since no sliding window is in use");
      if (slides && layer < layers) windows[layer] = window;
      ++layer;
    }
    require(window == 0 || layer == layers, "{}: layer_types has {} entries, for {} layers",
            fields.place(), layer, layers);
  }
  if (std::ranges::max(windows) == 0) windows.clear();
  return windows;
}

Index read_sliding_window(const ConfigFields& fields) {
  if (fields.json().contains("sliding_window") && !fields.has("sliding_window")) return 0;
  return fields.extent("sliding_window", 4096);
}

FamilyReading read_llama_dialect(const ConfigFields& fields, const LlamaDialect& dialect) {
  fields.require_one_of("hidden_act", {"silu", "swish"});
  fields.require_one_of("partial_rotary_factor", {1, nullptr});
  fields.require_one_of("rope_interleaved", {false, nullptr});
  const ModelConfig config = llama_config(fields, dialect);
  const Rope rope = config.rope.value_or(Rope{});

  Json scaling = json_of(rope);
  scaling.erase("rope_theta");
  return {
      .config = config,
      .dropout = {.attention =
                      fields.has("attention_dropout") ? fields.rate("attention_dropout", 0) : 0},
      .deciding = {{"model_type", dialect.model_type},
                   {"num_hidden_layers", config.layers},
                   {"num_attention_heads", config.heads},
                   {"num_key_value_heads", config.kv_heads},
                   {"head_dim", config.head_size},
                   {"hidden_size", config.width},
                   {"intermediate_size", config.mlp_width},
                   {"vocab_size", config.vocabulary},
                   {"rms_norm_eps", config.norm_epsilon},
                   {"pad_token_id", config.padding_token < 0 ? Json() : Json(config.padding_token)},
                   {"rope_parameters", json_of(rope)},
                   {"sliding_windows", config.windows}},
      .for_export = {{"architectures", Json::array({dialect.architecture})},
                     {"rope_theta", rope.theta},
                     {"rope_scaling", rope.scaling == Rope::Scaling::none ? Json() : scaling},
                     {"rope_parameters", json_of(rope)}}};
}

void add_llama_layers(const ModelConfig& config, ParamList& params, ParamId tokens,
                      Sequential& trunk) {
  const Index width = config.width;
  const Index query_width = config.heads * config.head_size;
  const Index key_width = config.kv_heads * config.head_size;
  const auto epsilon = static_cast<float>(config.norm_epsilon);
  const auto angles =
      std::make_shared<RotaryAngles>(config.rope.value_or(Rope{}), config.head_size);

  trunk.add<Embedding>(tokens, std::nullopt, config.padding_token);
  for (Index layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    const auto part = [&](const char* name, Index inputs, Index outputs, bool has_bias) {
      return std::pair(
          prefix + name,
          Projection::Spec{inputs, outputs, {.deviation = config.init_deviation}, has_bias});
    };
    const auto project = [&](const auto&... parts) {
      return Projection::declare_packed(params, {parts...});
    };
    params.begin_unit();
    Sequential& block = trunk.add<Recomputable>().layers();

    Sequential& attention = block.add<Residual>().branch();
    attention.add<LayerNorm>(params, prefix + "input_layernorm", width, epsilon, Norm::rms);
    attention.add<Linear>(project(part("self_attn.q_proj", width, query_width, config.qkv_bias),
                                  part("self_attn.k_proj", width, key_width, config.qkv_bias),
                                  part("self_attn.v_proj", width, key_width, config.qkv_bias)));
    if (config.qk_norm) {
      attention.add<HeadNorm>(params, prefix + "self_attn.q_norm", Range{0, query_width},
                              config.head_size, epsilon);
      attention.add<HeadNorm>(params, prefix + "self_attn.k_norm",
                              Range{query_width, query_width + key_width}, config.head_size,
                              epsilon);
    }
    attention.add<Rotary>(angles, query_width + key_width);
    attention.add<CausalAttention>(config.heads, config.kv_heads, config.window_of(layer),
                                   params.declare_dropout(config.dropout.attention));
    attention.add<Linear>(
        project(part("self_attn.o_proj", query_width, width, config.output_bias)));

    Sequential& mlp = block.add<Residual>().branch();
    mlp.add<LayerNorm>(params, prefix + "post_attention_layernorm", width, epsilon, Norm::rms);
    mlp.add<Linear>(project(part("mlp.gate_proj", width, config.mlp_width, config.mlp_bias),
                            part("mlp.up_proj", width, config.mlp_width, config.mlp_bias)));
    mlp.add<SwiGlu>();
    mlp.add<Linear>(project(part("mlp.down_proj", config.mlp_width, width, config.mlp_bias)));
  }
  params.begin_unit();
  trunk.add<LayerNorm>(params, "model.norm", width, epsilon, Norm::rms);
}

ModelFamily llama_family() { return {"llama", read_llama, kLlamaTokenTable, add_llama_layers}; }

}  // namespace lockstep
