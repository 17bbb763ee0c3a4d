#include "model/families/registry.hpp"

#include <memory>
#include <vector>

#include "core/error.hpp"

namespace lockstep {
namespace {

std::vector<ModelFamily> all_families() {
  return {gpt2_family(), llama_family(), mistral_family(), qwen2_family(), qwen3_family()};
}

/// What a token's forward pass leaves for backward, where a whole block leaves `block_row`.
Index kept_row_bytes(const ModelConfig& config, const MicroBatchSize& size, Index block_row) {
  const Index element = size_of(size.dtype);
  if (size.recompute == Recompute::blocks)
    return block_row + config.layers * config.width * element;
  const Index cheap = (2 * config.width + config.mlp_width) * element;
  const Index recomputed_blocks = size.recompute == Recompute::light ? config.layers - 1 : 0;
  return config.layers * block_row - recomputed_blocks * cheap;
}

}  // namespace

std::vector<Json> model_types() {
  std::vector<Json> types;
  for (const ModelFamily& family : all_families()) types.emplace_back(family.model_type);
  return types;
}

ModelFamily family_named(std::string_view model_type) {
  for (const ModelFamily& family : all_families()) {
    if (family.model_type == model_type) return family;
  }
  reject("there is no model family {}", model_type);
}

std::optional<ModelConfig> preset_named(std::string_view name) {
  if (name == "nano")
    return {{.layers = 4, .heads = 4, .width = 128, .context = 64, .vocabulary = 256}};
  if (name == "mini")
    return {{.layers = 6, .heads = 6, .width = 384, .context = 256, .vocabulary = 256}};
  if (name == "gpt2") return ModelConfig{};
  return std::nullopt;
}

LanguageModel build_model(const ModelConfig& config) {
  const ModelFamily family = family_named(config.model_type);
  LanguageModel model{ParamList(config.lora)};
  const auto declare_table = [&](const char* name) {
    return model.params.declare(name, {config.vocabulary, config.width},
                                {.deviation = config.init_deviation});
  };
  const ParamId tokens = declare_table(family.token_table);
  family.add_layers(config, model.params, tokens, *model.trunk);
  const ParamId head = config.tied_head ? model.params.tie(tokens) : declare_table(kHeadWeight);
  model.head = std::make_unique<CrossEntropyHead>(model.params, head);
  return model;
}

double activation_bytes(const ModelConfig& config, const MicroBatchSize& size) {
  const Index element = size_of(size.dtype);
  const Index normed_heads = config.qk_norm ? config.heads + config.kv_heads : 0;
  const Index block_row =
      (4 * config.width + config.qkv_width() + (config.heads + normed_heads) * config.head_size +
       (config.gated_mlp ? 3 : 2) * config.mlp_width + 7 * config.lora.rank) *
          element +
      bytes_of<float>(config.heads + 4 + 2 * normed_heads);
  // One block more than training keeps covers the ends and the gradients.
  Index row = block_row;
  if (size.training) row += kept_row_bytes(config, size, block_row);
  if (config.rope) row += bytes_of<float>(2 * config.head_size);  // The rotary angles.
  const Index logits =
      CrossEntropyHead::chunk_rows(config.vocabulary, size.logit_elements, size.tokens) *
      CrossEntropyHead::padded(config.vocabulary) * element;
  return static_cast<double>(size.tokens) * static_cast<double>(row) + static_cast<double>(logits);
}

}  // namespace lockstep
