#include "train/data/sequences.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace lockstep {

Sequences::Sequences(CorpusPart part, std::optional<Random> shuffle,
                     std::shared_ptr<const EpochLayout> layout)
    : part_(std::move(part)),
      shuffle_(shuffle),
      layout_(layout ? std::move(layout) : all_windows(part_)) {}

Sequences Sequences::thinned_to(Index most) const {
  Sequences thinned = *this;
  thinned.count_ = std::min(count_, most);
  return thinned;
}

std::span<const Range> Sequences::inputs_of(Index sequence) const {
  const auto among_all = __extension__(__int128{sequence} * layout_->count() / count_);
  return layout_->inputs_of(static_cast<Index>(among_all));
}

std::span<const Range> Sequences::inputs_at(Index position) const {
  const Index sequence = position % count_;
  return inputs_of(shuffle_ ? shuffle_->fork(position / count_).permute(sequence, count_)
                            : sequence);
}

bool Sequences::has_a_target() const {
  for (Index sequence = 0; sequence < count_; ++sequence) {
    if (corpus().keeps_any_target_of(inputs_of(sequence).front())) return true;
  }
  return false;
}

void Sequences::prefetch(Range positions) const {
  for (Index position = positions.begin; position < positions.end; ++position) {
    for (const Range inputs : inputs_at(position))
      corpus().prefetch({inputs.begin, inputs.end + 1});
  }
}

void Sequences::read(Index position, const SequenceBuffers& to) const {
  Index filled = 0;
  const auto end_document = [&](Index length) {
    if (!to.positions.empty())
      std::iota(to.positions.begin() + filled, to.positions.begin() + filled + length, 0);
    filled += length;
  };
  for (const Range inputs : inputs_at(position)) {
    const std::span<Token> targets = to.targets.subspan(filled, inputs.size());
    corpus().read(inputs.begin, to.inputs.subspan(filled, inputs.size()));
    corpus().read(inputs.begin + 1, targets);
    corpus().mask(inputs.begin, targets, kIgnoredTarget);
    end_document(inputs.size());
  }
  std::ranges::fill(to.inputs.subspan(filled), 0);
  std::ranges::fill(to.targets.subspan(filled), kIgnoredTarget);
  end_document(seq_len() - filled);
}

}  // namespace lockstep
