#include "doctor/values.hpp"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>

#include "optim/verify/reference_math.hpp"

namespace lockstep::doctor {
namespace {

std::uint16_t fp16_bits(double exact) {
  const int sign = std::signbit(exact) ? 0x8000 : 0;
  const double magnitude = std::abs(exact);
  if (std::isnan(exact)) return 0x7e00;
  if (std::isinf(exact)) return sign | 0x7c00;
  if (magnitude < 0x1p-14) return sign | static_cast<int>(magnitude * 0x1p24);
  const int exponent = std::ilogb(magnitude);
  return sign | (exponent + 15) << 10 |
         (static_cast<int>(std::ldexp(magnitude, 10 - exponent)) - 1024);
}

}  // namespace

Values random_values(Index count, Index seed, DType dtype, double deviation) {
  std::mt19937_64 engine(seed);
  std::normal_distribution<double> normal(0, deviation);
  Values values(count);
  for (double& value : values) value = reference::round_to(dtype, normal(engine));
  return values;
}

Values small_integers(Index count, Index seed, int largest) {
  std::mt19937_64 engine(seed);
  Values values(count);
  for (double& value : values) value = static_cast<double>(engine() % (2 * largest + 1)) - largest;
  return values;
}

std::vector<std::byte> encode(const Values& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  for (Index i = 0; i < std::ssize(values); ++i) {
    auto bits = std::bit_cast<std::uint64_t>(values[i]);
    if (dtype != DType::fp64) {
      const double exact = reference::round_to(dtype, values[i]);
      bits = std::bit_cast<std::uint32_t>(static_cast<float>(exact));
      if (dtype == DType::bf16) bits >>= 16;
      if (dtype == DType::fp16) bits = fp16_bits(exact);
    }
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  return bytes;
}

Values values_of(TensorView view) {
  if (view.dtype == DType::fp64) return {view.as<double>(), view.as<double>() + view.size()};
  return reference::decode({view.as<std::byte>(), static_cast<std::size_t>(view.bytes())},
                           view.dtype);
}

double norm_of(const Values& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

double rounding_of(DType dtype) {
  if (dtype == DType::fp32) return 0x1p-24;
  return dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
}

bool is_within(double actual, double expected, double tolerance) {
  if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return true;
  return std::isfinite(tolerance) && std::abs(actual - expected) <= tolerance;
}

}  // namespace lockstep::doctor
