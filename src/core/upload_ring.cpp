#include "core/upload_ring.hpp"

#include <algorithm>

namespace lockstep {

UploadRing::UploadRing(Device& device, Stream& stream, Index bytes)
    : device_(device), stream_(stream) {
  for (Slot& slot : slots_) slot = {device.allocate_pinned(bytes), device.create_event()};
}

void* UploadRing::claim_bytes(Index bytes) {
  current_ = (current_ + 1) % slots_.size();
  Slot& slot = slots_[current_];
  slot.copied->synchronize();
  if (slot.memory.bytes() < bytes)
    slot.memory = device_.allocate_pinned(std::max(bytes, 2 * slot.memory.bytes()));
  claimed_bytes_ = bytes;
  return slot.memory.data();
}

void UploadRing::send(void* to) {
  stream_.copy(to, slots_[current_].memory.data(), claimed_bytes_);
  stream_.record(*slots_[current_].copied);
}

}  // namespace lockstep
