#pragma once

#include <optional>

#include "model/families/family.hpp"

// For the families that are a Llama with small changes.

namespace lockstep {

inline constexpr const char* kLlamaTokenTable = "model.embed_tokens.weight";

struct LlamaDialect {
  std::string_view model_type;
  /// Its class in `transformers`.
  const char* architecture;
  // What `transformers` takes for a field that is absent.
  Index context;
  Index vocabulary;
  Index mlp_width;
  std::optional<Index> kv_heads{};
};

/// All but the biases, which are the caller's to set.
FamilyReading read_llama_dialect(const ConfigFields& fields, const LlamaDialect& dialect);
void add_llama_layers(const ModelConfig& config, ParamList& params, ParamId tokens,
                      Sequential& trunk);

}  // namespace lockstep
