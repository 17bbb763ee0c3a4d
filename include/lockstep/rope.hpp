#pragma once

#include <cstdint>

#include "lockstep/types.hpp"

namespace lockstep {

/// The frequencies of rotary position embedding.
struct Rope {
  /// `linear` slows all of them by `factor`. `llama3` slows those that turn less than
  /// `low_freq_factor` times over `original_context`, leaves those that turn more than
  /// `high_freq_factor` times, and blends those between.
  enum class Scaling : std::uint8_t { none, linear, llama3 };

  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  Index original_context = 0;

  bool operator==(const Rope&) const = default;
};

}  // namespace lockstep
