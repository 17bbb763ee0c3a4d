#pragma once

#include <span>

#include "kernels/model_ops.hpp"

namespace lockstep {

struct Sampling {
  /// With 0, always the likeliest token.
  double temperature = 0.8;
  /// Only so many of the likeliest tokens can be drawn; 0 for all.
  Index top_k = 0;
};

/// The token that `uniform`, a random number in (0, 1), draws. The logits must be finite.
Token draw_token(std::span<const float> logits, const Sampling& sampling, double uniform);

}  // namespace lockstep
