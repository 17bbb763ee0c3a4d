#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "train/data/sequences.hpp"

namespace lockstep {

/// How far a run has come in one source's series.
struct SourcePlace {
  Index position = 0;
  /// Where it stood when the present weights began to hold.
  Index origin = 0;
};

/// Takes each sequence from the source whose next is due soonest, among those that are not ahead of
/// their share. So each count is always within one sequence of its share.
class Mixture final : public SequenceSeries {
 public:
  /// No weight is negative, and one is positive.
  Mixture(std::vector<Sequences> sources, std::vector<double> weights);

  const std::vector<Sequences>& sources() const { return sources_; }
  /// They add up to 1.
  const std::vector<double>& shares() const { return shares_; }

  /// No earlier position can be read afterwards. A lone source needs no `places`.
  void start_at(Index position, const std::vector<SourcePlace>& places);
  /// Before the sequence at that position.
  std::vector<SourcePlace> places_at(Index position) const;
  /// Its source, and its position in that one's series.
  std::pair<const Sequences*, Index> locate(Index position) const;

  /// An epoch: all sequences of the sources that have a share.
  Index count() const override;
  Index seq_len() const override { return sources_.front().seq_len(); }
  Packing packing() const override { return sources_.front().packing(); }
  void read(Index position, const SequenceBuffers& to) const override;
  void prefetch(Range positions) const override;

 private:
  struct State {
    Index position = 0;
    std::vector<SourcePlace> places{};
  };

  std::size_t next_source() const;
  void move_to(Index position) const;

  std::vector<Sequences> sources_;
  std::vector<double> shares_;
  State start_;
  // A choice depends on all before it. Recent states are kept, so that going back is quick.
  mutable State cursor_;
  mutable std::deque<State> recent_;
};

}  // namespace lockstep
