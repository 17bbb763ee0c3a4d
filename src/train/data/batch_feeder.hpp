#pragma once

#include <span>

#include "core/upload_ring.hpp"
#include "model/layers/layer.hpp"
#include "train/data/sequences.hpp"

namespace lockstep {

/// Brings batches to the device. A batch lasts until the next, in stream order.
class BatchFeeder {
 public:
  BatchFeeder(Device& device, Stream& stream, Index most_tokens);

  Batch feed(const SequenceSeries& series, Range positions);
  /// One sequence, with no targets.
  Batch feed(std::span<const Token> tokens);

 private:
  std::span<Token> claim_slot(Index count);
  const Token* send_slot();

  Buffer on_device_;
  UploadRing ring_;
};

}  // namespace lockstep
