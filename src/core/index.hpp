#pragma once

#include "lockstep/types.hpp"

namespace lockstep {

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

template <class T>
constexpr Index bytes_of(Index count) {
  return count * static_cast<Index>(sizeof(T));
}

/// The half-open interval [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool operator==(const Range&) const = default;
};

constexpr Range intersect(Range a, Range b) {
  const Index begin = a.begin > b.begin ? a.begin : b.begin;
  const Index end = a.end < b.end ? a.end : b.end;
  return {begin, end > begin ? end : begin};
}

/// Piece `index` when `whole` is cut into pieces of `size`. The last ones may be short or empty.
constexpr Range piece_of(Range whole, Index size, Index index) {
  const Index begin = whole.begin + index * size;
  return begin < whole.end ? intersect(whole, {begin, begin + size}) : Range{whole.end, whole.end};
}

}  // namespace lockstep
