#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

/// Pieces, bin after bin.
struct Bins {
  std::vector<Range> pieces;
  std::vector<Index> ends;

  Index count() const { return std::ssize(ends); }
  std::span<const Range> bin(Index number) const {
    const Index first = number > 0 ? ends[number - 1] : 0;
    return std::span(pieces).subspan(first, ends[number] - first);
  }
  void end_bin() { ends.push_back(std::ssize(pieces)); }
  void clear() {
    pieces.clear();
    ends.clear();
  }
};

/// Each bin takes the longest piece that is left, and then those that fill the rest best, by a
/// subset sum. Best-fit decreasing, the usual way, wastes several percent where lengths are alike.
/// Runs resume by position, so the result for given pieces must never change.
class BinPacker {
 public:
  /// No piece may be empty, or longer than `capacity`.
  void pack(std::span<const Range> pieces, Index capacity, Bins& bins);

 private:
  void take(Index piece, Bins& bins);
  void fill(Bins& bins);
  /// Adds a row to `sums_`, for the subsets with and without one more length.
  void add_to_sums(Index length, Index words);

  std::span<const Range> pieces_;
  Index room_ = 0;
  std::vector<Index> longest_first_;
  /// The pieces that are left, as a ring in their own order. The entry past the last is its head.
  std::vector<Index> next_, previous_;
  std::vector<Index> candidates_;
  /// Row i has a bit for each sum that the first i candidates can make.
  std::vector<std::uint64_t> sums_;
};

}  // namespace lockstep
