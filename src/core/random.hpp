#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

/// Random numbers as a pure function of a key and a counter. Nothing depends on the order in which
/// they are drawn, and so nothing depends on the number of ranks or threads.
class Random {
 public:
  explicit Random(std::uint64_t seed) : key_(scramble(seed)) {}

  /// An independent generator for a named or numbered purpose.
  Random fork(std::string_view purpose) const;
  Random fork(Index number) const { return Random(bits(number)); }

  std::uint64_t bits(Index counter) const;
  /// In (0, 1).
  double uniform(Index counter) const;
  /// With those of an endless series from number `first` on.
  void fill_normal(std::span<float> values, double deviation, Index first = 0) const;
  /// Where a shuffle of [0, size) sends `index`. It needs no table.
  Index permute(Index index, Index size) const;

  /// One to one. The constants here and in bits() are SplitMix64's (Steele, Lea and Flood, 2014).
  static constexpr std::uint64_t scramble(std::uint64_t value) {
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
    value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
    return value ^ (value >> 31);
  }

 private:
  std::uint64_t key_;
};

}  // namespace lockstep
