// A Llama with no biases, whose attention has a sliding window.

#include "model/families/llama.hpp"

namespace lockstep {
namespace {

std::vector<Index> read_mistral_windows(const ConfigFields& fields, Index layers) {
  return windows_by_layer(fields, layers, read_sliding_window(fields), 0);
}

FamilyReading read_mistral(const ConfigFields& fields) {
  FamilyReading reading = read_llama_dialect(
      fields, {"mistral", "MistralForCausalLM", 131072, 32000, 14336, 8, {}, read_mistral_windows});
  reading.config.qkv_bias = reading.config.output_bias = reading.config.mlp_bias = false;
  return reading;
}

}  // namespace

ModelFamily mistral_family() {
  return {"mistral", read_mistral, kLlamaTokenTable, add_llama_layers};
}

}  // namespace lockstep
