#include "train/windows.hpp"

#include <utility>

namespace lockstep {

Windows::Windows(std::shared_ptr<const Corpus> corpus, Range tokens, Index seq_len,
                 std::optional<Random> shuffle)
    : corpus_(std::move(corpus)), tokens_(tokens), seq_len_(seq_len), shuffle_(shuffle) {}

void Windows::read(Index position, std::span<Token> inputs, std::span<Token> targets) const {
  Index window = position % count();
  if (shuffle_) window = shuffle_->fork(position / count()).permute(window, count());
  const Index first = tokens_.begin + window * seq_len_;
  corpus_->read(first, inputs);
  corpus_->read(first + 1, targets);
  corpus_->mask(first, targets, kIgnoredTarget);
}

}  // namespace lockstep
