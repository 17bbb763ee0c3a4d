#include "comm/message_exchange.hpp"

#include <algorithm>

#include "core/cpu/cpu_device.hpp"

namespace lockstep {
namespace {

Index chunk_bytes_for(int ranks) {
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

std::byte* MessageExchange::staging(int peer, Range chunk) const {
  const Index among_peers = peer < group_->rank() ? peer : peer - 1;
  return staging_.as<std::byte>() + (among_peers * kChunksInFlight + slot_of(chunk)) * chunk_bytes_;
}

void MessageExchange::post(int peer, Transfer transfer, Range chunk, const char* operation) {
  MessageBatch& batch = *batches_[slot_of(chunk)];
  if (transfer.incoming != nullptr)
    batch.start_receive(peer, transfer.incoming, chunk.size(), operation);
  if (transfer.outgoing != nullptr)
    batch.start_send(peer, transfer.outgoing, chunk.size(), operation);
}

}  // namespace lockstep
