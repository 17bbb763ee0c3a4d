#include <cfloat>
#include <cmath>
#include <string>

#include "core/error.hpp"
#include "model/families/family.hpp"
#include "model/layers/attention.hpp"
#include "model/layers/layers.hpp"
#include "model/layers/linear.hpp"

namespace lockstep {
namespace {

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

  return {.config = config,
          .dropout = {fields.rate("embd_pdrop", 0.1), fields.rate("attn_pdrop", 0.1),
                      fields.rate("resid_pdrop", 0.1)},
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

void add_gpt2_layers(const ModelConfig& config, ParamList& params, ParamId tokens,
                     Sequential& trunk) {
  const Index width = config.width;
  const auto epsilon = static_cast<float>(config.norm_epsilon);
  const Init init{.deviation = config.init_deviation};
  // Every branch adds to the residual stream, whose variance would otherwise grow with depth.
  const Init branch_end{.deviation =
                            init.deviation / std::sqrt(2 * static_cast<double>(config.layers))};

  const auto add_dropout = [&](Sequential& layers, float rate) {
    if (rate > 0) layers.add<Dropout>(params.declare_dropout(rate));
  };

  trunk.add<Embedding>(tokens,
                       params.declare("transformer.wpe.weight", {config.context, width}, init));
  add_dropout(trunk, config.dropout.embedding);
  for (Index layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = "transformer.h." + std::to_string(layer) + ".";
    const auto project = [&](const char* name, Index inputs, Index outputs, Init start) {
      return Projection::declare(params, prefix + name,
                                 {inputs, outputs, start, true, Projection::Layout::inputs_first});
    };
    params.begin_unit();
    Sequential& block = trunk.add<Recomputable>().layers();

    Sequential& attention = block.add<Residual>().branch();
    attention.add<LayerNorm>(params, prefix + "ln_1", width, epsilon);
    attention.add<Linear>(project("attn.c_attn", width, 3 * width, init));
    attention.add<CausalAttention>(config.heads, config.heads, 0,
                                   params.declare_dropout(config.dropout.attention));
    attention.add<Linear>(project("attn.c_proj", width, width, branch_end));
    add_dropout(attention, config.dropout.residual);

    Sequential& mlp = block.add<Residual>().branch();
    mlp.add<LayerNorm>(params, prefix + "ln_2", width, epsilon);
    const Projection expand = project("mlp.c_fc", width, config.mlp_width, init);
    mlp.add<GeluMlp>(expand, project("mlp.c_proj", config.mlp_width, width, branch_end));
    add_dropout(mlp, config.dropout.residual);
  }
  params.begin_unit();
  trunk.add<LayerNorm>(params, "transformer.ln_f", width, epsilon);
}

}  // namespace

ModelFamily gpt2_family() { return {"gpt2", read_gpt2, "transformer.wte.weight", add_gpt2_layers}; }

}  // namespace lockstep
