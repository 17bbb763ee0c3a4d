#pragma once

#include <cmath>
#include <cstdint>

#include "core/host_device.hpp"
#include "kernels/adamw_coefficients.hpp"
#include "kernels/stochastic_rounding.hpp"

// Muon's numbers, written once for every back end.

namespace lockstep {

/// An iteration maps each singular value s to kLinear s + kCubic s^3 + kQuintic s^5.
inline constexpr float kLinear = 3.4445F;
inline constexpr float kCubic = -4.7750F;
inline constexpr float kQuintic = 2.0315F;

LOCKSTEP_HOST_DEVICE inline float normalizing_factor(double sum_squares) {
  return static_cast<float>(1 / std::fmax(std::sqrt(sum_squares), 1e-7));
}

/// With g = gradient * unscale * clip:
///   momentum = kept * momentum + added * g
///   direction = of_momentum * momentum + of_gradient * g
struct MomentumCoefficients {
  GradientFactors factors;
  float kept;
  float added;
  float of_momentum;
  float of_gradient;
  std::uint32_t rounding_key;
};

LOCKSTEP_HOST_DEVICE inline MomentumCoefficients momentum_coefficients(const UpdatePlan& plan,
                                                                       std::int32_t tensor) {
  const GroupSettings& settings = plan.groups[plan.tensors[tensor].group];
  const auto kept = static_cast<float>(settings.momentum);
  const auto added = static_cast<float>(1 - settings.momentum);
  return {gradient_factors(plan.factors->unscale, plan.factors->clip, settings.maximize),
          kept,
          added,
          settings.nesterov ? kept : 1,
          settings.nesterov ? added : 0,
          rounding_key(plan.seed, plan.update_numbers[tensor], tensor)};
}

/// weight = decay * weight - step_size * direction
struct MuonCoefficients {
  float decay;
  float step_size;
};

LOCKSTEP_HOST_DEVICE inline MuonCoefficients muon_coefficients(const MuonUpdateArgs& args) {
  const TensorOptions options = args.plan.tensors[args.tensor];
  const GroupSettings& settings = args.plan.groups[options.group];
  const double lr = settings.lr * args.plan.factors->rate;
  const auto rows = static_cast<double>(args.rows);
  const auto cols = static_cast<double>(args.cols);
  const double scale = settings.muon_scaling == MuonScaling::original
                           ? std::sqrt(std::fmax(1.0, rows / cols))
                           : 0.2 * std::sqrt(std::fmax(rows, cols));
  return {static_cast<float>(1 - (options.decays ? lr * settings.weight_decay : 0)),
          static_cast<float>(lr * scale)};
}

}  // namespace lockstep
