#include "train/windows.hpp"

#include <algorithm>
#include <utility>

namespace lockstep {

Windows::Windows(std::shared_ptr<const Corpus> corpus, Range tokens, Index seq_len,
                 std::optional<Random> shuffle)
    : corpus_(std::move(corpus)), tokens_(tokens), seq_len_(seq_len), shuffle_(shuffle) {}

Windows Windows::thinned_to(Index most) const {
  Windows thinned = *this;
  thinned.count_ = std::min(count_, most);
  return thinned;
}

Index Windows::first_token_of(Index window) const {
  const auto among_all = __extension__(__int128{window} * all_windows() / count_);
  return tokens_.begin + static_cast<Index>(among_all) * seq_len_;
}

bool Windows::has_a_target() const {
  const Index together = count_ == all_windows() ? count_ : 1;
  for (Index window = 0; window < count_; window += together) {
    const Index first = first_token_of(window);
    if (corpus_->keeps_any_target_of({first, first + together * seq_len_})) return true;
  }
  return false;
}

Index Windows::first_token_at(Index position) const {
  const Index window = position % count();
  return first_token_of(shuffle_ ? shuffle_->fork(position / count()).permute(window, count())
                                 : window);
}

void Windows::prefetch(Range positions) const {
  for (Index position = positions.begin; position < positions.end; ++position) {
    const Index first = first_token_at(position);
    corpus_->prefetch({first, first + seq_len_ + 1});
  }
}

void Windows::read(Index position, std::span<Token> inputs, std::span<Token> targets) const {
  const Index first = first_token_at(position);
  corpus_->read(first, inputs);
  corpus_->read(first + 1, targets);
  corpus_->mask(first, targets, kIgnoredTarget);
}

}  // namespace lockstep
