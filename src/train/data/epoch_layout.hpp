#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "comm/host_group.hpp"
#include "io/corpus.hpp"

namespace lockstep {

enum class Packing : std::uint8_t {
  /// By what the shards hold. It is resolved before any sequence is laid out.
  automatic,
  /// Window i has the inputs iT to iT + T - 1, whatever documents those are from.
  stream,
  /// Whole documents, each of which sees only itself. One that is too long is split.
  documents,
};

/// A part of a corpus, and how it is cut into sequences.
struct CorpusPart {
  std::shared_ptr<const Corpus> corpus;
  Range tokens;
  Index seq_len;
  Packing packing = Packing::stream;
};

/// Which tokens make up each sequence of an epoch. It does not depend on the number of ranks.
class EpochLayout : public Interface {
 public:
  virtual Index count() const = 0;
  /// The inputs of that sequence, with a range for each document. The target of an input is the
  /// token after it. They last until the next call.
  virtual std::span<const Range> inputs_of(Index sequence) const = 0;
  /// The share of all sequences' tokens that are padding.
  virtual double padding() const = 0;
};

std::shared_ptr<const EpochLayout> all_windows(const CorpusPart& part);

/// Sequences without a target are left out, but for the windows of shards that say nothing of
/// themselves, whose runs must resume as they began. With `world` it is collective, and each rank
/// reads a share of the indexes and masks; all must have the same part.
std::shared_ptr<const EpochLayout> lay_out_epoch(const CorpusPart& part, const HostGroup* world);

}  // namespace lockstep
