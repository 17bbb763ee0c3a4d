#include "optim/verify/check_sample.hpp"

#include <algorithm>
#include <iterator>

#include "core/random.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

CheckSample::CheckSample(const ParamLayout& layout, const Options& options) : layout_(layout) {
  for (const Segment& segment : layout.segments()) {
    if (!segment.format.frozen()) trained_.end = segment.elements.end;
  }
  // An element brings each term, each rank's weight, and from each holder the sum, twice, and about
  // three arrays of state before and after.
  const int holders =
      zero_stage(options) == 0 ? layout.all_ranks() : layout.all_ranks() / layout.ranks();
  const Index element_bytes = bytes_of<float>(term_count(options, layout.all_ranks()) +
                                              layout.all_ranks() + Index{8} * holders);
  const Index budget = options.check_bytes / element_bytes;
  const std::span<const ParamId> tensors = layout.tensors_in(trained_);
  Index elements = 0;
  for (const ParamId id : tensors) elements += layout.elements_of(id).size();
  if (options.check_bytes == 0 || elements <= budget) {
    whole_size_ = elements;
    return;
  }

  constexpr Index kShortestRun = 16;
  window_ = std::max<Index>(1, budget / 2 / layout.ranks());
  tensors_at_once_ = std::clamp<Index>(budget / 2 / kShortestRun, 1, std::ssize(tensors));
  run_ = std::max<Index>(1, budget / 2 / tensors_at_once_);
}

std::vector<Piece> CheckSample::pieces(Index number) const {
  if (is_whole()) return layout_.pieces_in(trained_, kLongestCheckedPiece);
  std::vector<Piece> pieces;
  const auto add = [&](Range elements) {
    std::ranges::copy(layout_.pieces_in(elements, kLongestCheckedPiece),
                      std::back_inserter(pieces));
  };

  // Offsets count through one rank's shards, end to end.
  const int ranks = layout_.ranks();
  const Range window = piece_of({0, trained_.end / ranks}, window_, number % period());
  for (Index bucket = layout_.bucket_at(window.begin * ranks);
       bucket <= layout_.bucket_at(window.end * ranks - 1); ++bucket) {
    const Range whole = layout_.bucket(bucket);
    const Range offsets = intersect(window, {whole.begin / ranks, whole.end / ranks});
    for (int owner = 0; owner < ranks; ++owner) {
      const Index shift = layout_.shard(bucket, owner).begin - whole.begin / ranks;
      add({offsets.begin + shift, offsets.end + shift});
    }
  }

  const std::span<const ParamId> tensors = layout_.tensors_in(trained_);
  constexpr Index kLongestCycle = Index{1} << 30;  // Keeps the count of turns in range.
  for (Index i = 0; i < tensors_at_once_; ++i) {
    const Index turn = number % kLongestCycle * tensors_at_once_ + i;
    const ParamId id = tensors[turn % std::ssize(tensors)];
    const Index runs = ceil_div(layout_.elements_of(id).size(), run_);
    add(piece_of(layout_.elements_of(id), run_,
                 Random(id).permute(turn / std::ssize(tensors) % runs, runs)));
  }
  std::ranges::sort(pieces, {}, [](const Piece& piece) {
    return std::pair(piece.elements.begin, piece.elements.end);
  });
  return pieces;
}

}  // namespace lockstep
