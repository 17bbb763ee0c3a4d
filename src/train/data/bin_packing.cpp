#include "train/data/bin_packing.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

constexpr Index kTakenPiece = -1;

}  // namespace

void BinPacker::pack(std::span<const Range> pieces, Index capacity, Bins& bins) {
  const Index count = std::ssize(pieces);
  pieces_ = pieces;
  longest_first_.resize(count);
  std::iota(longest_first_.begin(), longest_first_.end(), 0);
  std::ranges::sort(longest_first_, {},
                    [&](Index piece) { return std::pair(-pieces[piece].size(), piece); });
  next_.resize(count + 1);
  previous_.resize(count + 1);
  for (Index piece = 0; piece <= count; ++piece) {
    next_[piece] = piece < count ? piece + 1 : 0;
    previous_[piece] = piece > 0 ? piece - 1 : count;
  }

  bins.clear();
  for (const Index longest : longest_first_) {
    if (previous_[longest] == kTakenPiece) continue;
    room_ = capacity;
    take(longest, bins);
    fill(bins);
    bins.end_bin();
  }
}

void BinPacker::take(Index piece, Bins& bins) {
  bins.pieces.push_back(pieces_[piece]);
  room_ -= pieces_[piece].size();
  next_[previous_[piece]] = next_[piece];
  previous_[next_[piece]] = previous_[piece];
  previous_[piece] = kTakenPiece;
}

void BinPacker::fill(Bins& bins) {
  // These two bound the table of sums, and leave enough choice for an exact fit.
  constexpr Index kRoomForChoice = 1024;
  constexpr Index kMostCandidates = 2 * kRoomForChoice;
  const Index head = std::ssize(pieces_);
  while (next_[head] != head && room_ - pieces_[next_[head]].size() >= kRoomForChoice)
    take(next_[head], bins);

  const Index words = room_ / 64 + 1;
  const auto can_make = [&](Index candidates, Index sum) {
    return (sums_[candidates * words + sum / 64] >> sum % 64 & 1) != 0;
  };
  candidates_.clear();
  sums_.assign(words, 0);
  sums_.front() = 1;
  for (Index piece = next_[head]; piece != head && std::ssize(candidates_) < kMostCandidates &&
                                  !can_make(std::ssize(candidates_), room_);
       piece = next_[piece]) {
    if (pieces_[piece].size() > room_) continue;
    candidates_.push_back(piece);
    add_to_sums(pieces_[piece].size(), words);
  }

  Index sum = room_;
  while (!can_make(std::ssize(candidates_), sum)) --sum;
  for (Index earlier = std::ssize(candidates_) - 1; sum > 0; --earlier) {
    if (can_make(earlier, sum)) continue;
    sum -= pieces_[candidates_[earlier]].size();
    take(candidates_[earlier], bins);
  }
}

void BinPacker::add_to_sums(Index length, Index words) {
  sums_.resize(sums_.size() + words);
  const std::span after = std::span(sums_).last(words);
  const std::span before = std::span(sums_).last(2 * words).first(words);
  const Index whole = length / 64;
  const Index bits = length % 64;
  for (Index word = 0; word < words; ++word) {
    after[word] = before[word];
    if (word >= whole) after[word] |= before[word - whole] << bits;
    if (word > whole && bits > 0) after[word] |= before[word - whole - 1] >> (64 - bits);
  }
}

}  // namespace lockstep
