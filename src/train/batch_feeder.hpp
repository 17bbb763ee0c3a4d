#pragma once

#include <array>
#include <memory>
#include <span>

#include "model/layer.hpp"
#include "train/windows.hpp"

namespace lockstep {

/// Brings batches to the device through a ring of pinned buffers, so that the host can run ahead.
/// A batch lasts until the next, in stream order.
class BatchFeeder {
 public:
  BatchFeeder(Device& device, Stream& stream, Index most_tokens);

  Batch feed(const Windows& windows, Range positions);
  /// One sequence, with no targets.
  Batch feed(std::span<const Token> tokens);

 private:
  struct Slot {
    Buffer tokens;
    /// The device has read the buffer.
    std::unique_ptr<Event> copied;
  };

  std::span<Token> claim_slot(Index count);
  const Token* send_slot(Index count);

  Stream& stream_;
  std::array<Slot, 4> slots_;
  std::size_t current_ = 0;
  Buffer on_device_;
};

}  // namespace lockstep
