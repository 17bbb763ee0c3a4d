// A Llama that normalizes each head of its queries and keys, with Qwen2's windows.

#include "model/families/llama.hpp"

namespace lockstep {
namespace {

FamilyReading read_qwen3(const ConfigFields& fields) {
  FamilyReading reading = read_llama_dialect(
      fields, {"qwen3", "Qwen3ForCausalLM", 32768, 151936, 22016, 32, 128, read_qwen_windows});
  reading.config.qk_norm = true;
  reading.config.qkv_bias = reading.config.output_bias = fields.flag("attention_bias", false);
  reading.config.mlp_bias = false;
  return reading;
}

}  // namespace

ModelFamily qwen3_family() { return {"qwen3", read_qwen3, kLlamaTokenTable, add_llama_layers}; }

}  // namespace lockstep
