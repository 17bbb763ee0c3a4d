#pragma once

#include <string_view>

#include "model/hf/config_fields.hpp"
#include "model/language_model.hpp"
#include "model/model_config.hpp"

namespace lockstep {

/// What a family makes of its config.
struct FamilyReading {
  ModelConfig config;
  /// What the config asks for.
  DropoutRates dropout;
  /// All that bears on the result, by its names in the file. Checkpoints hold this.
  Json deciding;
  /// What an export must say, beyond what the file did.
  Json for_export;
};

/// One kind of `transformers` model. Each is a file beside this one, and a line in registry.cpp.
struct ModelFamily {
  /// As in config.json.
  std::string_view model_type;
  /// Refuses, by name, any field that calls for another computation than add_layers() builds.
  FamilyReading (*read)(const ConfigFields& fields);
  const char* token_table;
  /// From the tokens to the last norm. It declares the parameters as `transformers` names them.
  void (*add_layers)(const ModelConfig& config, ParamList& params, ParamId token_table,
                     Sequential& trunk);
};

ModelFamily gpt2_family();
ModelFamily llama_family();
ModelFamily mistral_family();
ModelFamily qwen2_family();
ModelFamily qwen3_family();

}  // namespace lockstep
