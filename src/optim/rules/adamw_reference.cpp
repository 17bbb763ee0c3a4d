#include "optim/rules/adamw_reference.hpp"

#include <cmath>
#include <limits>

namespace lockstep::reference {

AdamWUpdate::AdamWUpdate(const AdamW& options, std::uint64_t update)
    : options_(options),
      m_bias_(1 - std::pow(options.beta1, static_cast<double>(update))),
      v_bias_(1 - std::pow(options.beta2, static_cast<double>(update))) {}

Expected AdamWUpdate::m(double old_m, double gradient) const {
  const double kept = options_.beta1 * old_m;
  const double added = (1 - options_.beta1) * (options_.maximize ? -gradient : gradient);
  return {kept + added, 8 * kRounding * (std::abs(kept) + std::abs(added)) + kUnderflow};
}

Expected AdamWUpdate::v(double old_v, double gradient) const {
  const double value = options_.beta2 * old_v + (1 - options_.beta2) * gradient * gradient;
  return {value, 16 * kRounding * value + kUnderflow};
}

Expected AdamWUpdate::master(double old_master, double new_m, double new_v) const {
  const double decayed = old_master - options_.lr * options_.weight_decay * old_master;
  // In the folded form, the correction of v applies to epsilon too.
  const bool folded = options_.eps_form == EpsilonForm::folded;
  const double eps = folded ? options_.eps / std::sqrt(v_bias_) : options_.eps;
  const double denominator = std::sqrt(new_v / v_bias_) + eps;
  const double move = options_.lr * (new_m / m_bias_) / denominator;
  const double divisor = folded ? std::sqrt(new_v) + options_.eps : denominator;
  const double underflow = kUnderflow * (1 + (1 + std::abs(new_m)) / divisor);
  const double cancellation = 2 * DBL_EPSILON * std::abs(old_master);  // In `decayed`, here.
  const double value = decayed - move;
  // An update that overflows is as the definition has it. The next step finds it, and skips.
  if (std::abs(value) > FLT_MAX)
    return {std::copysign(std::numeric_limits<double>::infinity(), value), 0};
  return {value,
          kRounding * (4 * std::abs(decayed) + 12 * std::abs(move)) + underflow + cancellation};
}

}  // namespace lockstep::reference
