#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "model/families/family.hpp"

namespace lockstep {

std::vector<Json> model_types();
ModelFamily family_named(std::string_view model_type);

inline constexpr std::string_view kPresets = "nano, mini, gpt2, llama3-1b, llama3-8b, llama3-70b";
std::optional<ModelConfig> preset_named(std::string_view name);

/// What an untied head is called in every family.
inline constexpr const char* kHeadWeight = "lm_head.weight";

/// The parameters have the names and shapes that `transformers` saves, and the tokens' table is the
/// first of them.
LanguageModel build_model(const ModelConfig& config);

struct MicroBatchSize {
  DType dtype;
  Index tokens;
  Index logit_elements;
  bool training = false;
  Recompute recompute = Recompute::nothing;
};

/// A bound on the activations of such micro-batches.
double activation_bytes(const ModelConfig& config, const MicroBatchSize& size);

}  // namespace lockstep
