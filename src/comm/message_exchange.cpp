#include "comm/message_exchange.hpp"

#include <algorithm>

#include "core/cpu/cpu_device.hpp"

namespace lockstep {
namespace {

Index chunk_bytes_for(int ranks) {
  // A multiple of this holds whole blocks of gradients, in any type.
  constexpr Index kShortest = Index{16} << 10;
  constexpr Index kLongest = Index{512} << 10;
  constexpr Index kAllPeers = Index{4} << 20;
  return std::clamp(kAllPeers / ranks / kShortest * kShortest, kShortest, kLongest);
}

}  // namespace

MessageExchange::MessageExchange(const HostGroup& world)
    : group_(world.split(0)),
      chunk_bytes_(chunk_bytes_for(world.size())),
      staging_(allocate_host_memory(kChunksInFlight * (world.size() - 1) * chunk_bytes_)) {
  for (auto& batch : batches_) batch = group_->make_batch(Index{2} * world.size());
}

void MessageExchange::send_recv(std::span<const Transfer> sends,
                                std::span<const Transfer> receives) {
  constexpr const char* kOperation = "a send and receive";
  MessageBatch& batch = *batches_.front();
  for (const auto& [peer, data] : receives)
    batch.start_receive(peer, data.data, data.bytes(), kOperation);
  for (const auto& [peer, data] : sends)
    batch.start_send(peer, data.data, data.bytes(), kOperation);
  batch.finish(kOperation);
}

std::byte* MessageExchange::staging(int peer, Range chunk) const {
  const Index among_peers = peer < group_->rank() ? peer : peer - 1;
  return staging_.as<std::byte>() + (among_peers * kChunksInFlight + slot_of(chunk)) * chunk_bytes_;
}

void MessageExchange::post(int peer, Ends ends, Range chunk, const char* operation) {
  MessageBatch& batch = *batches_[slot_of(chunk)];
  if (ends.incoming != nullptr) batch.start_receive(peer, ends.incoming, chunk.size(), operation);
  if (ends.outgoing != nullptr) batch.start_send(peer, ends.outgoing, chunk.size(), operation);
}

}  // namespace lockstep
