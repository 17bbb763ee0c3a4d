#pragma once

#include <cstdint>

#include "kernels/stochastic_rounding.hpp"

namespace lockstep {

/// Which elements of a matrix are dropped. Nothing is stored: the mask is a function of the key and
/// of an element's place in the whole run, and so is the same in backward and on any rank.
/// docs/models.md defines it.
struct DropoutMask {
  float rate = 0;
  std::uint64_t key = 0;
  /// The number of the matrix's first row among all that the run has had.
  Index first_row = 0;

  constexpr bool is_on() const { return rate > 0; }
  constexpr float kept_factor() const { return 1 / (1 - rate); }
  /// An element is dropped if the upper 24 bits of its noise are below this.
  constexpr std::uint32_t threshold() const { return static_cast<std::uint32_t>(rate * 0x1p24F); }
  constexpr std::uint32_t key_of(Index row) const {
    return static_cast<std::uint32_t>(Random::scramble(key + static_cast<std::uint64_t>(first_row) +
                                                       static_cast<std::uint64_t>(row)));
  }
  LOCKSTEP_HOST_DEVICE bool keeps(std::uint32_t row_key, Index col) const {
    return rounding_noise(row_key, col) >> 8 >= threshold();
  }
};

}  // namespace lockstep
