#include "model/families/registry.hpp"

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "model/layers/layers.hpp"
#include "model/layers/linear.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep {
namespace {

void add_gpt2(const ModelConfig& config, ParamList& params, ParamId tokens, Sequential& trunk) {
  const Index width = config.width;
  const auto epsilon = static_cast<float>(config.norm_epsilon);
  const Init init{.deviation = config.init_deviation};
  // Every branch adds to the residual stream, whose variance would otherwise grow with depth.
  const Init branch_end{.deviation =
                            init.deviation / std::sqrt(2 * static_cast<double>(config.layers))};

  trunk.add<Embedding>(tokens,
                       params.declare("transformer.wpe.weight", {config.context, width}, init));
  for (Index layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = "transformer.h." + std::to_string(layer) + ".";
    const auto project = [&](const char* name, Index inputs, Index outputs, Init start) {
      return Projection::declare(params, prefix + name,
                                 {inputs, outputs, start, true, Projection::Layout::inputs_first});
    };
    Sequential& block = trunk.add<Recomputable>().layers();

    Sequential& attention = block.add<Residual>().branch();
    attention.add<LayerNorm>(params, prefix + "ln_1", width, epsilon);
    attention.add<Linear>(project("attn.c_attn", width, 3 * width, init));
    attention.add<CausalAttention>(config.heads);
    attention.add<Linear>(project("attn.c_proj", width, width, branch_end));

    Sequential& mlp = block.add<Residual>().branch();
    mlp.add<LayerNorm>(params, prefix + "ln_2", width, epsilon);
    const Projection expand = project("mlp.c_fc", width, config.mlp_width, init);
    mlp.add<GeluMlp>(expand, project("mlp.c_proj", config.mlp_width, width, branch_end));
  }
  trunk.add<LayerNorm>(params, "transformer.ln_f", width, epsilon);
}

void add_llama(const ModelConfig& config, ParamList& params, ParamId tokens, Sequential& trunk) {
  const Index width = config.width;
  const Index query_width = config.heads * config.head_size;
  const Index key_width = config.kv_heads * config.head_size;
  const auto epsilon = static_cast<float>(config.norm_epsilon);
  const auto angles = std::make_shared<RotaryAngles>(config.rope, config.head_size);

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
    Sequential& block = trunk.add<Recomputable>().layers();

    Sequential& attention = block.add<Residual>().branch();
    attention.add<LayerNorm>(params, prefix + "input_layernorm", width, epsilon, Norm::rms);
    attention.add<Linear>(project(part("self_attn.q_proj", width, query_width, config.qkv_bias),
                                  part("self_attn.k_proj", width, key_width, config.qkv_bias),
                                  part("self_attn.v_proj", width, key_width, config.qkv_bias)));
    attention.add<Rotary>(angles, query_width + key_width);
    attention.add<CausalAttention>(config.heads, config.kv_heads);
    attention.add<Linear>(
        project(part("self_attn.o_proj", query_width, width, config.output_bias)));

    Sequential& mlp = block.add<Residual>().branch();
    mlp.add<LayerNorm>(params, prefix + "post_attention_layernorm", width, epsilon, Norm::rms);
    mlp.add<Linear>(project(part("mlp.gate_proj", width, config.mlp_width, config.mlp_bias),
                            part("mlp.up_proj", width, config.mlp_width, config.mlp_bias)));
    mlp.add<SwiGlu>();
    mlp.add<Linear>(project(part("mlp.down_proj", config.mlp_width, width, config.mlp_bias)));
  }
  trunk.add<LayerNorm>(params, "model.norm", width, epsilon, Norm::rms);
}

/// What a token's forward pass leaves for backward, where a whole block leaves `block_row`.
Index kept_row_bytes(const ModelConfig& config, const PassSize& pass, Index block_row) {
  const Index element = size_of(pass.dtype);
  if (pass.recompute == Recompute::blocks)
    return block_row + config.layers * config.width * element;
  const Index cheap = (2 * config.width + config.mlp_width) * element;
  const Index recomputed_blocks = pass.recompute == Recompute::light ? config.layers - 1 : 0;
  return config.layers * block_row - recomputed_blocks * cheap;
}

}  // namespace

std::optional<ModelConfig> preset_named(std::string_view name) {
  if (name == "nano")
    return {{.layers = 4, .heads = 4, .width = 128, .context = 64, .vocabulary = 256}};
  if (name == "mini")
    return {{.layers = 6, .heads = 6, .width = 384, .context = 256, .vocabulary = 256}};
  if (name == "gpt2") return ModelConfig{};
  return std::nullopt;
}

LanguageModel build_model(const ModelConfig& config) {
  const bool is_gpt2 = config.family == Family::gpt2;
  LanguageModel model;
  const auto declare_table = [&](const char* name) {
    return model.params.declare(name, {config.vocabulary, config.width},
                                {.deviation = config.init_deviation});
  };
  const ParamId tokens =
      declare_table(is_gpt2 ? "transformer.wte.weight" : "model.embed_tokens.weight");
  (is_gpt2 ? add_gpt2 : add_llama)(config, model.params, tokens, *model.trunk);
  const ParamId head = config.tied_head ? model.params.tie(tokens) : declare_table(kHeadWeight);
  model.head = std::make_unique<CrossEntropyHead>(model.params, head);
  return model;
}

double activation_bytes(const ModelConfig& config, const PassSize& pass) {
  const bool is_gpt2 = config.family == Family::gpt2;
  const Index element = size_of(pass.dtype);
  const Index block_row = (4 * config.width + config.qkv_width() + config.heads * config.head_size +
                           (is_gpt2 ? 2 : 3) * config.mlp_width) *
                              element +
                          bytes_of<float>(config.heads + 4);
  // One block more than training keeps covers the ends and the gradients.
  Index row = block_row;
  if (pass.training) row += kept_row_bytes(config, pass, block_row);
  if (!is_gpt2) row += bytes_of<float>(2 * config.head_size);  // The rotary angles.
  const Index logits =
      CrossEntropyHead::chunk_rows(config.vocabulary, pass.logit_elements, pass.tokens) *
      CrossEntropyHead::padded(config.vocabulary) * element;
  return static_cast<double>(pass.tokens) * static_cast<double>(row) + static_cast<double>(logits);
}

}  // namespace lockstep
