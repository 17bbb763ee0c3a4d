#include "core/random.hpp"

#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace lockstep {

std::uint64_t Random::bits(Index counter) const {
  return scramble(key_ + (static_cast<std::uint64_t>(counter) + 1) * 0x9e3779b97f4a7c15);
}

Random Random::fork(std::string_view purpose) const {
  Random child = *this;
  for (const char letter : purpose) child = child.fork(static_cast<unsigned char>(letter));
  return child;
}

double Random::uniform(Index counter) const {
  return (static_cast<double>(bits(counter) >> 12) + 0.5) * 0x1p-52;
}

void Random::fill_normal(std::span<float> values, double deviation, Index first) const {
  // Box-Muller: two uniform numbers give two normal ones.
  for (Index i = -(first % 2); i < std::ssize(values); i += 2) {
    const double radius = deviation * std::sqrt(-2 * std::log(uniform(first + i)));
    const double angle = 2 * std::numbers::pi * uniform(first + i + 1);
    if (i >= 0) values[i] = static_cast<float>(radius * std::cos(angle));
    if (i + 1 < std::ssize(values)) values[i + 1] = static_cast<float>(radius * std::sin(angle));
  }
}

Index Random::permute(Index index, Index size) const {
  // A Feistel network permutes the next power of four; results past the end go round again.
  constexpr Index kRounds = 8;
  const auto half_bits = (std::bit_width(static_cast<std::uint64_t>(size - 1)) + 1) / 2;
  const Index mask = (Index{1} << half_bits) - 1;
  do {
    Index left = index >> half_bits;
    Index right = index & mask;
    for (Index round = 0; round < kRounds; ++round) {
      left ^= static_cast<Index>(bits(right * kRounds + round)) & mask;
      std::swap(left, right);
    }
    index = left << half_bits | right;
  } while (index >= size);
  return index;
}

}  // namespace lockstep
