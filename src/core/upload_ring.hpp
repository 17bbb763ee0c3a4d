#pragma once

#include <array>
#include <memory>
#include <span>

#include "core/device.hpp"

namespace lockstep {

/// Brings host data to a device through a ring of pinned buffers, so that the host can run ahead.
/// A stream may read pageable memory long after the copy was queued.
class UploadRing {
 public:
  /// Each buffer starts with room for `bytes`, and grows if it must.
  UploadRing(Device& device, Stream& stream, Index bytes = 0);

  /// Memory for the caller to fill. It waits if the device has yet to read what was there.
  template <class T>
  std::span<T> claim(Index count) {
    return {static_cast<T*>(claim_bytes(bytes_of<T>(count))), static_cast<std::size_t>(count)};
  }
  /// Queues the copy of what was claimed last.
  void send(void* to);

 private:
  struct Slot {
    Buffer memory;
    /// The device has read the memory.
    std::unique_ptr<Event> copied;
  };

  void* claim_bytes(Index bytes);

  Device& device_;
  Stream& stream_;
  std::array<Slot, 4> slots_;
  std::size_t current_ = 0;
  Index claimed_bytes_ = 0;
};

}  // namespace lockstep
