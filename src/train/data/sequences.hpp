#pragma once

#include <memory>
#include <optional>
#include <span>

#include "core/random.hpp"
#include "kernels/model_ops.hpp"
#include "train/data/epoch_layout.hpp"

namespace lockstep {

/// Each is seq_len long.
struct SequenceBuffers {
  std::span<Token> inputs;
  std::span<Token> targets;
  /// Within their documents. It may be empty.
  std::span<std::int32_t> positions{};
};

/// An endless series of sequences, the same at any rank count.
class SequenceSeries {
 public:
  virtual ~SequenceSeries() = default;

  /// In one epoch.
  virtual Index count() const = 0;
  virtual Index seq_len() const = 0;
  virtual Packing packing() const = 0;
  /// What its documents leave free is one more document, with no targets.
  virtual void read(Index position, const SequenceBuffers& to) const = 0;
  /// Sets the disk to work on those, so that a later read() need not wait for it.
  virtual void prefetch(Range positions) const = 0;

 protected:
  SequenceSeries() = default;
  SequenceSeries(const SequenceSeries&) = default;
  SequenceSeries& operator=(const SequenceSeries&) = default;
};

/// The series of one part of a corpus. Each epoch visits each of its sequences once.
class Sequences final : public SequenceSeries {
 public:
  /// With `shuffle`, each epoch has an order of its own. The default layout is all_windows().
  explicit Sequences(CorpusPart part, std::optional<Random> shuffle = std::nullopt,
                     std::shared_ptr<const EpochLayout> layout = nullptr);

  /// The series of at most so many of them, evenly spaced from the first.
  Sequences thinned_to(Index most) const;

  Index count() const override { return count_; }
  Index seq_len() const override { return part_.seq_len; }
  Packing packing() const override { return part_.packing; }
  void read(Index position, const SequenceBuffers& to) const override;
  void prefetch(Range positions) const override;

  const Corpus& corpus() const { return *part_.corpus; }
  Range tokens() const { return part_.tokens; }
  double padding() const { return layout_->padding(); }
  /// False if masks drop every one.
  bool has_a_target() const;
  /// As EpochLayout::inputs_of().
  std::span<const Range> inputs_at(Index position) const;

 private:
  std::span<const Range> inputs_of(Index sequence) const;

  CorpusPart part_;
  std::optional<Random> shuffle_;
  std::shared_ptr<const EpochLayout> layout_;
  Index count_ = layout_->count();
};

/// That of a run's training data.
inline std::optional<Random> data_shuffle(Index seed, bool shuffles) {
  return shuffles ? std::optional(Random(seed).fork("data")) : std::nullopt;
}

}  // namespace lockstep
