#pragma once

#include <optional>
#include <string_view>

#include "model/language_model.hpp"
#include "model/model_config.hpp"

namespace lockstep {

inline constexpr std::string_view kPresets = "nano, mini, gpt2";
std::optional<ModelConfig> preset_named(std::string_view name);

/// What an untied head is called in every family.
inline constexpr const char* kHeadWeight = "lm_head.weight";

/// The parameters have the names and shapes that `transformers` saves, and the tokens' table is the
/// first of them.
LanguageModel build_model(const ModelConfig& config);

struct PassSize {
  DType dtype;
  Index tokens;
  Index logit_elements;
  bool training = false;
  Recompute recompute = Recompute::nothing;
};

/// A bound on the activations of such passes.
double activation_bytes(const ModelConfig& config, const PassSize& pass);

}  // namespace lockstep
