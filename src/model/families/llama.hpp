#pragma once

#include <optional>
#include <vector>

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
  std::optional<Index> head_size{};
  /// Gives ModelConfig::windows for so many layers. Null for a family that has none.
  std::vector<Index> (*read_windows)(const ConfigFields& fields, Index layers) = nullptr;
};

/// `window` for the layers that `layer_types` says are sliding; without that field, for those from
/// `first_sliding` on.
std::vector<Index> windows_by_layer(const ConfigFields& fields, Index layers, Index window,
                                    Index first_sliding);
/// `sliding_window`, or 0 if it is null.
Index read_sliding_window(const ConfigFields& fields);
std::vector<Index> read_qwen_windows(const ConfigFields& fields, Index layers);

/// All but the biases, which are the caller's to set.
FamilyReading read_llama_dialect(const ConfigFields& fields, const LlamaDialect& dialect);
void add_llama_layers(const ModelConfig& config, ParamList& params, ParamId tokens,
                      Sequential& trunk);

}  // namespace lockstep
