// A Llama with biases on its queries, keys and values.

#include "core/error.hpp"
#include "model/families/llama.hpp"

namespace lockstep {
namespace {

FamilyReading read_qwen2(const ConfigFields& fields) {
  FamilyReading reading =
      read_llama_dialect(fields, {"qwen2", "Qwen2ForCausalLM", 32768, 151936, 22016, 32});
  reading.config.qkv_bias = true;
  reading.config.output_bias = reading.config.mlp_bias = false;
  if (!fields.has("layer_types") && fields.has("use_sliding_window") &&
      fields.flag("use_sliding_window", false)) {
    require(fields.whole("max_window_layers", 28, 0, ConfigFields::kLargestExtent) >=
                reading.config.layers,
            "{}: use_sliding_window is true, and only false is supported", fields.place());
  }
  return reading;
}

}  // namespace

ModelFamily qwen2_family() { return {"qwen2", read_qwen2, kLlamaTokenTable, add_llama_layers}; }

}  // namespace lockstep
