#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/types.hpp"

namespace lockstep {

/// The frequencies of rotary position embedding.
struct Rope {
  /// `linear` slows all of them by `factor`. `llama3` slows those that turn less than
  /// `low_freq_factor` times over `original_context`, leaves those that turn more than
  /// `high_freq_factor` times, and blends those between. `yarn` does the like with `beta_slow` and
  /// `beta_fast`, and also lengthens queries and keys.
  enum class Scaling : std::uint8_t { none, linear, llama3, yarn };

  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  Index original_context = 0;

  // YaRN's, as `transformers` names them.
  double beta_fast = 32;
  double beta_slow = 1;
  /// By default 1 + ln(factor) / 10.
  std::optional<double> attention_factor{};
  bool truncate = true;

  bool operator==(const Rope&) const = default;
};

}  // namespace lockstep
