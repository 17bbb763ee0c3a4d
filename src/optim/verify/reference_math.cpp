#include "optim/verify/reference_math.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "core/error.hpp"

namespace lockstep::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Encoding {
  int fraction_bits;
  int max_exponent;

  int min_exponent() const { return 1 - max_exponent; }
  double rounding() const { return 0.5 / (1 << fraction_bits); }
  double largest() const { return std::ldexp(2 - 2 * rounding(), max_exponent); }
};

Encoding format_of(DType dtype) {
  switch (dtype) {
    case DType::bf16: return {7, 127};
    case DType::fp16: return {10, 15};
    case DType::fp32: return {23, 127};
    case DType::fp64:
    case DType::int32: break;
  }
  throw Error(fmt::format("the reference check cannot decode {}", name_of(dtype)));
}

/// The value of every 16-bit pattern.
std::vector<double> all_values(Encoding format) {
  std::vector<double> values;
  const int one = 1 << format.fraction_bits;
  for (int bits = 0; bits < 0x10000; ++bits) {
    const int exponent = bits % 0x8000 / one - format.max_exponent;
    const int fraction = bits % one;
    double magnitude = std::ldexp(one + fraction, exponent - format.fraction_bits);
    if (exponent < format.min_exponent()) {
      magnitude = std::ldexp(fraction, format.min_exponent() - format.fraction_bits);
    } else if (exponent > format.max_exponent) {
      magnitude = fraction == 0 ? kInfinity : std::numeric_limits<double>::quiet_NaN();
    }
    values.push_back(bits < 0x8000 ? magnitude : -magnitude);
  }
  return values;
}

template <class Stored, class Decode>
std::vector<double> decode_each(std::span<const std::byte> bytes, const Decode& decode_one) {
  std::vector<double> values(bytes.size() / sizeof(Stored));
  for (std::size_t i = 0; i < values.size(); ++i) {
    Stored stored{};
    std::memcpy(&stored, &bytes[i * sizeof stored], sizeof stored);
    values[i] = decode_one(stored);
  }
  return values;
}

double spacing_at(double value, Encoding format) {
  return std::ldexp(1.0, std::max(std::ilogb(value), format.min_exponent()) - format.fraction_bits);
}

}  // namespace

std::vector<double> decode(std::span<const std::byte> bytes, DType dtype) {
  if (dtype == DType::fp32) return decode_each<float>(bytes, [](float value) { return value; });
  require<Error>(dtype == DType::bf16 || dtype == DType::fp16,
                 "the reference check cannot decode {}", name_of(dtype));
  static const std::vector<double> bf16_values = all_values(format_of(DType::bf16));
  static const std::vector<double> fp16_values = all_values(format_of(DType::fp16));
  const std::vector<double>& values = dtype == DType::bf16 ? bf16_values : fp16_values;
  return decode_each<std::uint16_t>(bytes, [&](std::uint16_t bits) { return values[bits]; });
}

double round_to(DType dtype, double value) {
  if (dtype == DType::fp32) return static_cast<float>(value);
  if (value == 0 || !std::isfinite(value)) return value;
  const Encoding format = format_of(dtype);
  const double spacing = spacing_at(value, format);
  const double rounded = std::nearbyint(value / spacing) * spacing;
  return std::abs(rounded) > format.largest() ? std::copysign(kInfinity, value) : rounded;
}

bool Expected::admits(double actual) const {
  if (!std::isfinite(value)) return !std::isfinite(actual);
  return std::abs(actual - value) <= tolerance;
}

bool Expected::admits_rounded(double actual, DType dtype) const {
  if (!std::isfinite(value)) return !std::isfinite(actual);
  return round_to(dtype, value - tolerance) <= actual &&
         actual <= round_to(dtype, value + tolerance);
}

bool Expected::admits_neighbour(double actual, DType dtype) const {
  if (!std::isfinite(value)) return !std::isfinite(actual);
  const auto round_down = [&](double exact) {
    const double spacing = spacing_at(exact, format_of(dtype));
    return std::floor(exact / spacing) * spacing;
  };
  return round_down(value - tolerance) <= actual && actual <= -round_down(-value - tolerance);
}

void RankSum::add(double term) {
  sum += term;
  magnitudes += std::abs(term);
}

Expected RankSum::expected(const SumPlan& plan) const {
  const auto terms = static_cast<double>(plan.terms);
  const double additions = (terms - 1) * kRounding * magnitudes;
  const Encoding format = format_of(plan.dtype);
  const double least = std::ldexp(1.0, format.min_exponent());
  // A term is in at most two partial sums that are rounded: its group's, and its round's.
  const double rounded = plan.roundings == 1
                             ? std::max(std::abs(sum) + additions, least)
                             : 2 * magnitudes + static_cast<double>(plan.roundings) * least;
  const double narrowing =
      plan.dtype == DType::fp32 || plan.terms == 1 ? 0 : format.rounding() * rounded;
  return {sum, 1.01 * (additions + narrowing) + terms * kUnderflow};
}

bool RankSum::may_overflow(const SumPlan& plan) const {
  return magnitudes + expected(plan).tolerance > format_of(plan.dtype).largest();
}

double scheduled_rate(const Schedule& schedule, double lr, std::uint64_t updates) {
  const auto u = static_cast<double>(updates);
  const auto warmup = static_cast<double>(schedule.warmup);
  if (u < warmup) return lr * (u + 1) / warmup;
  if (schedule.kind == ScheduleKind::constant) return lr;

  const auto steps = static_cast<double>(schedule.steps);
  const double progress = u >= steps ? 1 : (u - warmup) / (steps - warmup);
  double fallen = progress;
  if (schedule.kind == ScheduleKind::cosine) {
    fallen = std::pow(std::sin(progress * std::numbers::pi / 2), 2);
  } else if (schedule.kind == ScheduleKind::wsd && schedule.decay_steps > 0) {
    const auto decay = static_cast<double>(schedule.decay_steps);
    fallen = u >= steps ? 1 : std::max(0.0, 1 - (steps - u) / decay);
  } else if (schedule.kind == ScheduleKind::wsd) {
    fallen = std::max(0.0, 5 * progress - 4);
  }
  return std::lerp(lr, lr * schedule.floor, fallen);
}

double clip_factor(double norm, double max_norm) {
  return max_norm > 0 && norm + 1e-6 > max_norm ? max_norm / (norm + 1e-6) : 1;
}

double overflow_ratio(double largest, double clip, double limit) {
  return std::max(largest / FLT_MAX, largest * clip / limit);
}

double spike_threshold(std::span<const double> recent_norms, double deviations) {
  if (deviations == 0 || recent_norms.size() < 64) return kInfinity;
  const auto count = static_cast<double>(recent_norms.size());
  double mean = 0;
  for (const double norm : recent_norms) mean += norm / count;
  double variance = 0;
  for (const double norm : recent_norms) variance += std::pow(norm - mean, 2) / (count - 1);
  return mean + deviations * std::max({std::sqrt(variance), mean / 1e6, DBL_MIN});
}

StepCounters counters_after(StepCounters before, SkipReason skip, double loss,
                            const LossScaling& scaling) {
  const bool applied = skip == SkipReason::none;
  StepCounters after = before;
  after.updates += applied ? 1 : 0;
  after.skips += applied ? 0 : 1;
  after.skips_in_a_row = applied ? 0 : before.skips_in_a_row + 1;
  if (!scaling.dynamic) return after;

  double scale = before.loss_scale;
  if (skip == SkipReason::not_finite && std::isfinite(loss)) {
    scale /= 2;
    after.clean_steps = 0;
  } else if (applied && ++after.clean_steps >= scaling.growth_interval) {
    scale *= 2;
    after.clean_steps = 0;
  }
  after.loss_scale = static_cast<float>(std::clamp(scale, scaling.floor, scaling.ceiling));
  return after;
}

}  // namespace lockstep::reference
