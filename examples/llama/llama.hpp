#pragma once

#include <lockstep/lockstep.hpp>

#include <cstdint>
#include <optional>

/// As in the config.json of `transformers`.
struct LlamaConfig {
  lockstep::Index vocabulary = 256;
  lockstep::Index layers = 2;
  lockstep::Index width = 64;
  lockstep::Index heads = 4;
  lockstep::Index kv_heads = 2;
  lockstep::Index head_size = 16;
  lockstep::Index mlp_width = 176;
  float norm_epsilon = 1e-5F;
  lockstep::Rope rope{};
  std::optional<lockstep::Index> padding_token{};
};

/// From token ids to logits. It is `transformers`' LlamaForCausalLM, but that q_proj, k_proj and
/// v_proj are the rows of one matrix, as gate_proj and up_proj are.
inline lockstep::nn::Sequential make_llama(const lockstep::Context& context,
                                           const LlamaConfig& config,
                                           lockstep::DType dtype = lockstep::DType::fp32) {
  namespace nn = lockstep::nn;
  std::uint64_t seed = 0;
  const auto add_linear = [&](nn::Sequential& to, lockstep::Index inputs, lockstep::Index outputs) {
    to.add<nn::Linear>(inputs, outputs, nn::Kaiming{++seed}, nn::Bias::none, dtype);
  };

  nn::Sequential model(context);
  model.add<nn::Embedding>(config.vocabulary, config.width, nn::Normal{}, dtype,
                           config.padding_token);
  for (lockstep::Index layer = 0; layer < config.layers; ++layer) {
    auto& attention = model.add<nn::Residual>();
    attention.add<nn::RMSNorm>(config.width, config.norm_epsilon, dtype);
    add_linear(attention, config.width, (config.heads + 2 * config.kv_heads) * config.head_size);
    attention.add<nn::Rotary>(config.heads, config.kv_heads, config.head_size, config.rope);
    attention.add<nn::CausalAttention>(config.heads, config.kv_heads);
    add_linear(attention, config.heads * config.head_size, config.width);

    auto& mlp = model.add<nn::Residual>();
    mlp.add<nn::RMSNorm>(config.width, config.norm_epsilon, dtype);
    add_linear(mlp, config.width, 2 * config.mlp_width);
    mlp.add<nn::SwiGLU>();
    add_linear(mlp, config.mlp_width, config.width);
  }
  model.add<nn::RMSNorm>(config.width, config.norm_epsilon, dtype);
  add_linear(model, config.width, config.vocabulary);
  return model;
}
