#pragma once

#include <optional>
#include <string_view>

#include "model/language_model.hpp"

namespace lockstep {

/// The defaults are those of the 124M model.
struct Gpt2Config {
  Index layers = 12;
  Index heads = 12;
  Index width = 768;
  Index context = 1024;
  Index vocabulary = 50257;
  Index mlp_width = 4 * width;
  double norm_epsilon = 1e-5;
  double init_deviation = 0.02;

  bool operator==(const Gpt2Config&) const = default;
};

inline constexpr std::string_view kGpt2Presets = "nano, mini, gpt2";
std::optional<Gpt2Config> gpt2_preset(std::string_view name);

/// The parameters have the names and shapes that `transformers` saves.
LanguageModel build_gpt2(const Gpt2Config& config);

/// A bound on the activations of passes over `tokens` tokens.
double activation_bytes(const Gpt2Config& config, DType dtype, Index tokens, Index logit_elements,
                        bool training);

}  // namespace lockstep
