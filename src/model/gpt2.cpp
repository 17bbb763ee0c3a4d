#include "model/gpt2.hpp"

#include <cmath>
#include <string>

#include "model/layers.hpp"

namespace lockstep {

std::optional<Gpt2Config> gpt2_preset(std::string_view name) {
  if (name == "nano")
    return {{.layers = 4, .heads = 4, .width = 128, .context = 64, .vocabulary = 256}};
  if (name == "mini")
    return {{.layers = 6, .heads = 6, .width = 384, .context = 256, .vocabulary = 256}};
  if (name == "gpt2") return Gpt2Config{};
  return std::nullopt;
}

LanguageModel build_gpt2(const Gpt2Config& config) {
  const Index width = config.width;
  const auto epsilon = static_cast<float>(config.norm_epsilon);
  const Init init{.deviation = config.init_deviation};
  // Every branch adds to the residual stream, whose variance would otherwise grow with depth.
  const Init branch_end{.deviation =
                            init.deviation / std::sqrt(2 * static_cast<double>(config.layers))};

  LanguageModel model;
  ParamList& params = model.params;
  const ParamId tokens = params.declare("transformer.wte.weight", {config.vocabulary, width}, init);
  const ParamId positions = params.declare("transformer.wpe.weight", {config.context, width}, init);
  model.trunk->add<Embedding>(tokens, positions);

  for (Index layer = 0; layer < config.layers; ++layer) {
    const std::string block = "transformer.h." + std::to_string(layer);

    Sequential& attention = model.trunk->add<Residual>().branch();
    attention.add<LayerNorm>(params, block + ".ln_1", width, epsilon);
    attention.add<Linear>(params, block + ".attn.c_attn", width, 3 * width, init);
    attention.add<CausalAttention>(config.heads);
    attention.add<Linear>(params, block + ".attn.c_proj", width, width, branch_end);

    Sequential& mlp = model.trunk->add<Residual>().branch();
    mlp.add<LayerNorm>(params, block + ".ln_2", width, epsilon);
    mlp.add<GeluMlp>(params, block + ".mlp", width, config.mlp_width, init, branch_end);
  }

  model.trunk->add<LayerNorm>(params, "transformer.ln_f", width, epsilon);
  model.head = std::make_unique<CrossEntropyHead>(params.tie(tokens));
  return model;
}

double activation_bytes(const Gpt2Config& config, DType dtype, Index tokens, Index logit_elements,
                        bool training) {
  // Training keeps each block's tensors. One block more covers the ends and the gradients.
  const Index blocks = training ? config.layers + 1 : 1;
  const Index block_row = (8 * config.width + 2 * config.mlp_width) * size_of(dtype) +
                          bytes_of<float>(config.heads + 4);
  const Index logits = CrossEntropyHead::chunk_rows(config.vocabulary, logit_elements, tokens) *
                       CrossEntropyHead::padded(config.vocabulary) * size_of(dtype);
  return static_cast<double>(tokens) * static_cast<double>(blocks * block_row) +
         static_cast<double>(logits);
}

}  // namespace lockstep
