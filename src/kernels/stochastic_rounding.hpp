#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.hpp"
#include "core/index.hpp"
#include "core/random.hpp"

// Rounding to bf16 that is right on average. To nearest, v would never move with a beta2 of 0.999:
// a step changes it by less than half of its last place.

namespace lockstep {

/// Of one update of one tensor. With an element's offset in the tensor it decides the rounding,
/// which thus depends on no rank, shard or thread.
LOCKSTEP_HOST_DEVICE inline std::uint32_t rounding_key(std::uint64_t seed, std::uint64_t update,
                                                       std::int32_t tensor) {
  const std::uint64_t of_update = Random::scramble(Random::scramble(seed) + update);
  return static_cast<std::uint32_t>(
      Random::scramble(of_update + static_cast<std::uint64_t>(tensor)));
}

// MurmurHash3's multipliers.
inline constexpr std::uint32_t kFirstNoiseFactor = 0x85ebca6b;
inline constexpr std::uint32_t kSecondNoiseFactor = 0xc2b2ae35;

/// Two independent halves, which serve two arrays.
LOCKSTEP_HOST_DEVICE inline std::uint32_t rounding_noise(std::uint32_t key, Index offset) {
  std::uint32_t bits = (key + static_cast<std::uint32_t>(offset)) * kFirstNoiseFactor;
  bits = (bits ^ (bits >> 15)) * kSecondNoiseFactor;
  return bits ^ (bits >> 16);
}

/// To one of the two nearest bf16 numbers, by the low half of `noise`.
LOCKSTEP_HOST_DEVICE inline float round_stochastically(float value, std::uint32_t noise) {
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(value) + (noise & 0xffffU);
  return value == value ? std::bit_cast<float>(bits & 0xffff0000U) : value;
}

}  // namespace lockstep
