// A Llama with biases on its queries, keys and values, and perhaps a window in its later layers.

#include "model/families/llama.hpp"

namespace lockstep {
namespace {

FamilyReading read_qwen2(const ConfigFields& fields) {
  FamilyReading reading = read_llama_dialect(
      fields, {"qwen2", "Qwen2ForCausalLM", 32768, 151936, 22016, 32, {}, read_qwen_windows});
  reading.config.qkv_bias = true;
  reading.config.output_bias = reading.config.mlp_bias = false;
  return reading;
}

}  // namespace

std::vector<Index> read_qwen_windows(const ConfigFields& fields, Index layers) {
  if (!fields.has("use_sliding_window") || !fields.flag("use_sliding_window", false))
    return windows_by_layer(fields, layers, 0, 0);
  const Index first_sliding =
      fields.has("layer_types")
          ? 0
          : fields.whole("max_window_layers", 28, 0, ConfigFields::kLargestExtent);
  return windows_by_layer(fields, layers, read_sliding_window(fields), first_sliding);
}

ModelFamily qwen2_family() { return {"qwen2", read_qwen2, kLlamaTokenTable, add_llama_layers}; }

}  // namespace lockstep
