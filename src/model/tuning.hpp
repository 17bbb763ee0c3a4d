#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "core/index.hpp"

// What fine-tuning adds to a model.

namespace lockstep {

/// In the places where `transformers` has dropout. Only GPT-2 has all three.
struct DropoutRates {
  float embedding = 0;
  float attention = 0;
  float residual = 0;

  bool operator==(const DropoutRates&) const = default;
};

/// One place in a model, whose masks are independent of all others.
struct DropoutSite {
  float rate = 0;
  Index number = 0;
};

/// Low-rank adapters: each target W acts as W + (alpha / rank) B A, and only A and B are trained.
struct Lora {
  /// With 0 there are none, and nothing is frozen.
  Index rank = 0;
  double alpha = 0;
  /// As in `peft`: each is the name of a linear layer, or its end after a dot. None means all.
  std::set<std::string> targets{};
  float dropout = 0;

  bool is_on() const { return rank > 0; }
  bool selects(const std::string& module) const;
  float scale() const { return static_cast<float>(alpha / static_cast<double>(rank)); }
  bool operator==(const Lora&) const = default;
};

/// As the options give it. What is left empty is a stored adapter's, or the default.
struct Tuning {
  Index lora_rank = 0;
  std::optional<double> lora_alpha{};
  std::set<std::string> lora_targets{};
  std::optional<double> lora_dropout{};
  std::optional<double> dropout{};
  bool has_dropout_of_config = false;
};

/// `module` itself, and each of its ends: all that would select it.
inline std::set<std::string> targets_selecting(const std::string& module) {
  std::set<std::string> names{module};
  for (auto dot = module.find('.'); dot != std::string::npos; dot = module.find('.', dot + 1))
    names.insert(module.substr(dot + 1));
  return names;
}

inline bool Lora::selects(const std::string& module) const {
  const auto is_target = [&](const std::string& name) { return targets.contains(name); };
  return targets.empty() || std::ranges::any_of(targets_selecting(module), is_target);
}

inline constexpr std::string_view kLoraPrefix = "base_model.model.";

/// As `peft` stores them. `matrix` is 'A' or 'B'.
inline std::string lora_tensor_name(const std::string& module, char matrix) {
  return std::string(kLoraPrefix) + module + ".lora_" + matrix + ".weight";
}

}  // namespace lockstep
