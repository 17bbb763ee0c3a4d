#pragma once

#include <cmath>
#include <cstdint>

#include "core/host_device.hpp"
#include "kernels/optimizer_ops.hpp"

// The fp32 numbers of an AdamW update, written once for every back end.

namespace lockstep {

/// Only their product has a meaning.
struct GradientFactors {
  float unscale;
  float clip;
};

LOCKSTEP_HOST_DEVICE inline GradientFactors gradient_factors(double unscale, double clip,
                                                             bool maximize) {
  // Either factor can be too small for fp32, as the clip is near a norm of 1e38. Moving a power of
  // two from one to the other evens them out, and changes no bit of the product.
  const double shift = std::ldexp(1.0, (std::ilogb(unscale) - std::ilogb(clip)) / 2);
  return {static_cast<float>((maximize ? -unscale : unscale) / shift),
          static_cast<float>(clip * shift)};
}

/// `update` counts from 1.
LOCKSTEP_HOST_DEVICE inline UpdateCoefficients update_coefficients(const AdamW& adamw,
                                                                   std::uint64_t update,
                                                                   double unscale, double clip) {
  const GradientFactors factors = gradient_factors(unscale, clip, adamw.maximize);
  const double correction1 = 1 - std::pow(adamw.beta1, static_cast<double>(update));
  const double root2 = std::sqrt(1 - std::pow(adamw.beta2, static_cast<double>(update)));
  const bool folded = adamw.eps_form == EpsilonForm::folded;
  return {.active = true,
          .unscale = factors.unscale,
          .clip = factors.clip,
          .beta1 = static_cast<float>(adamw.beta1),
          .rest1 = static_cast<float>(1 - adamw.beta1),
          .beta2 = static_cast<float>(adamw.beta2),
          .rest2 = static_cast<float>(1 - adamw.beta2),
          .decay = static_cast<float>(1 - adamw.lr * adamw.weight_decay),
          .step_size = static_cast<float>(adamw.lr * (folded ? root2 : 1) / correction1),
          .v_correction = static_cast<float>(folded ? 1 : 1 / root2),
          .eps = static_cast<float>(adamw.eps)};
}

/// Writes each tensor's coefficients. `Team` is as in step_decision.hpp.
template <class Team>
LOCKSTEP_HOST_DEVICE void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients) {
  // The powers cost more than updating a small tensor, and most tensors need the same ones.
  UpdateCoefficients known;
  TensorOptions known_options;
  std::uint64_t known_update = 0;
  for (Index tensor = Team::member(); tensor < plan.tensor_count; tensor += Team::size()) {
    const TensorOptions options = plan.tensors[tensor];
    const std::uint64_t update = plan.update_numbers[tensor];
    if (update != 0 && (update != known_update || options != known_options)) {
      AdamW adamw = plan.groups[options.group];
      adamw.lr *= plan.factors->rate;
      if (!options.decays) adamw.weight_decay = 0;
      known = update_coefficients(adamw, update, plan.factors->unscale, plan.factors->clip);
      known_options = options;
      known_update = update;
    }
    coefficients[tensor] = update != 0 ? known : UpdateCoefficients{};
  }
}

}  // namespace lockstep
