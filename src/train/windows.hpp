#pragma once

#include <memory>
#include <optional>
#include <span>

#include "core/random.hpp"
#include "io/corpus.hpp"
#include "kernels/model_ops.hpp"

namespace lockstep {

/// An endless series of sequences from part of a corpus, the same at any rank count. Window i has
/// tokens iT to iT + T: T inputs, and the same shifted by one as targets. Each epoch of the series
/// visits every window once.
class Windows {
 public:
  /// `tokens` must make at least one window. With `shuffle`, each epoch has an order of its own.
  Windows(std::shared_ptr<const Corpus> corpus, Range tokens, Index seq_len,
          std::optional<Random> shuffle = std::nullopt);

  /// The series of at most so many of the windows, evenly spaced from the first.
  Windows thinned_to(Index most) const;

  /// In one epoch.
  Index count() const { return count_; }
  Index seq_len() const { return seq_len_; }
  const Corpus& corpus() const { return *corpus_; }
  /// False if masks drop every one.
  bool has_a_target() const;

  /// Its part of the corpus.
  Range tokens() const { return tokens_; }
  /// Where in the corpus the window at `position` of the series starts.
  Index first_token_at(Index position) const;
  /// The window at `position` of the series.
  void read(Index position, std::span<Token> inputs, std::span<Token> targets) const;

  /// Sets the disk to work on those, so that a later read() need not wait for it.
  void prefetch(Range positions) const;

 private:
  Index all_windows() const { return (tokens_.size() - 1) / seq_len_; }
  Index first_token_of(Index window) const;

  std::shared_ptr<const Corpus> corpus_;
  Range tokens_;
  Index seq_len_;
  std::optional<Random> shuffle_;
  Index count_ = all_windows();
};

/// That of a run's training data.
inline std::optional<Random> data_shuffle(Index seed, bool shuffles) {
  return shuffles ? std::optional(Random(seed).fork("data")) : std::nullopt;
}

}  // namespace lockstep
