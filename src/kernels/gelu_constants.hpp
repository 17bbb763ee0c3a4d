#pragma once

namespace lockstep {

// GELU's tanh form is x sigmoid(z) with z = linear x + cubic x^3, which needs one exponential.
inline constexpr float kGeluLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

}  // namespace lockstep
