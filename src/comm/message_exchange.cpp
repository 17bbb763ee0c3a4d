#include "comm/message_exchange.hpp"

#include <algorithm>

#include "comm/deadline.hpp"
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

MessageExchange::MessageExchange(const MpiWorld& world)
    : world_(world),
      comm_(world.mpi(), world.stall_policy()),
      chunk_bytes_(chunk_bytes_for(world.size())),
      staging_(allocate_host_memory(kChunksInFlight * (world.size() - 1) * chunk_bytes_)) {
  for (auto& requests : requests_) requests.reserve(Index{2} * world.size());
}

std::byte* MessageExchange::staging(int peer, Range chunk) const {
  const Index among_peers = peer < world_.rank() ? peer : peer - 1;
  return staging_.as<std::byte>() + (among_peers * kChunksInFlight + slot_of(chunk)) * chunk_bytes_;
}

void MessageExchange::post(int peer, Transfer transfer, Range chunk, const char* operation) {
  // One tag is enough: messages between two ranks are matched in the order that they were posted.
  std::vector<MPI_Request>& requests = requests_[slot_of(chunk)];
  const auto count = static_cast<int>(chunk.size());
  if (transfer.incoming != nullptr) {
    check_mpi(MPI_Irecv(transfer.incoming, count, MPI_BYTE, peer, 0, comm_.get(),
                        &requests.emplace_back()),
              operation);
  }
  if (transfer.outgoing != nullptr) {
    check_mpi(MPI_Isend(transfer.outgoing, count, MPI_BYTE, peer, 0, comm_.get(),
                        &requests.emplace_back()),
              operation);
  }
}

void MessageExchange::finish(Range chunk, const char* operation) {
  std::vector<MPI_Request>& requests = requests_[slot_of(chunk)];
  if (requests.empty()) return;
  await(world_, requests, operation);
  requests.clear();
}

}  // namespace lockstep
