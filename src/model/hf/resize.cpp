#include "model/hf/resize.hpp"

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "model/hf/config_fields.hpp"

namespace lockstep {

ConfigFile resized(const ConfigFile& file, const ModelSize& size) {
  const ModelConfig& old = file.config;
  const auto checked = [](const char* option, std::optional<Index> given, Index usual, Index most) {
    const Index value = given.value_or(usual);
    require(value > 0 && value <= most, "{} must be from 1 to {}, not {}", option, most, value);
    return value;
  };
  const Index width = checked("--width", size.width, old.width, ConfigFields::kLargestExtent);
  const Index layers = checked("--layers", size.layers, old.layers, ConfigFields::kMostLayers);
  require(size.heads || old.heads * width % old.width == 0,
          "--width {} is no multiple of the model's {} for each head; give --heads too", width,
          old.width / old.heads);
  const Index heads = checked("--heads", size.heads, old.heads * width / old.width, width);
  require(width % heads == 0, "--heads {} must divide the width of {}", heads, width);

  Json json = Json::parse(file.text);
  const Index mlp_width = std::max<Index>(1, old.mlp_width * width / old.width);
  if (old.model_type == "gpt2") {
    for (const char* alias : {"hidden_size", "num_hidden_layers", "num_attention_heads"})
      json.erase(alias);
    json.update(
        {{"n_embd", width}, {"n_layer", layers}, {"n_head", heads}, {"n_inner", mlp_width}});
  } else {
    require(layers == old.layers || old.windows.empty() || !json.contains("layer_types"),
            "--layers cannot extend the config's layer_types; edit those");
    if (layers != old.layers) json.erase("layer_types");
    json.update({{"hidden_size", width},
                 {"num_hidden_layers", layers},
                 {"num_attention_heads", heads},
                 {"num_key_value_heads", heads / std::gcd(heads, old.heads / old.kv_heads)},
                 {"intermediate_size", mlp_width},
                 {"head_dim", old.head_size * old.heads * width / old.width / heads}});
  }
  return parse_config(json.dump(), "the config with --width, --layers and --heads");
}

}  // namespace lockstep
