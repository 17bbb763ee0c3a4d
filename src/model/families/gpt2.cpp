#include <cfloat>

#include "core/error.hpp"
#include "model/hf/config_fields.hpp"

namespace lockstep {

FamilyReading read_gpt2(const ConfigFields& fields) {
  fields.require_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  fields.require_one_of("scale_attn_weights", {true});
  fields.require_one_of("scale_attn_by_inverse_layer_idx", {false});

  // `transformers` lets a general name override GPT-2's own.
  const auto name_of = [&](const char* own, const char* general) {
    return fields.json().contains(general) ? general : own;
  };
  const ModelConfig usual;
  const Index width = fields.extent(name_of("n_embd", "hidden_size"), usual.width);
  const ModelConfig config{
      .layers = fields.whole(name_of("n_layer", "num_hidden_layers"), usual.layers, 1,
                             ConfigFields::kMostLayers),
      .heads = fields.extent(name_of("n_head", "num_attention_heads"), usual.heads),
      .width = width,
      .context = fields.extent(name_of("n_positions", "max_position_embeddings"), usual.context),
      .vocabulary = fields.extent("vocab_size", usual.vocabulary),
      .mlp_width = fields.has("n_inner") ? fields.extent("n_inner", nullptr) : 4 * width,
      .norm_epsilon = fields.number("layer_norm_epsilon", usual.norm_epsilon, FLT_MIN),
      .init_deviation = fields.number("initializer_range", usual.init_deviation, 0),
      .tied_head = fields.flag("tie_word_embeddings", true)};
  require(width % config.heads == 0, "{}: n_embd {} is not a multiple of n_head {}", fields.place(),
          width, config.heads);

  const double dropout = fields.number("attn_pdrop", 0.1, 0) + fields.number("embd_pdrop", 0.1, 0) +
                         fields.number("resid_pdrop", 0.1, 0);
  return {.config = config,
          .asks_for_dropout = dropout > 0,
          .deciding = {{"model_type", "gpt2"},
                       {"n_layer", config.layers},
                       {"n_head", config.heads},
                       {"n_embd", config.width},
                       {"n_inner", config.mlp_width},
                       {"n_positions", config.context},
                       {"vocab_size", config.vocabulary},
                       {"layer_norm_epsilon", config.norm_epsilon}},
          .for_export = {{"architectures", Json::array({"GPT2LMHeadModel"})}}};
}

}  // namespace lockstep
