#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>

#include "comm/communicator.hpp"
#include "comm/host_group.hpp"
#include "core/device.hpp"

namespace lockstep {

/// Exchanges long arrays with a set of peers, chunk by chunk. One chunk is on its way while the one
/// before is put to use, still in the cache.
class MessageExchange {
 public:
  /// Either may be null.
  struct Ends {
    const std::byte* outgoing;
    std::byte* incoming;
  };

  explicit MessageExchange(const HostGroup& world);

  /// For each chunk of [0, bytes), exchanges route(peer, chunk) with every peer, and then calls
  /// use(chunk).
  template <class Route, class Use>
  void run(std::span<const int> peers, Index bytes, const char* operation, const Route& route,
           const Use& use) {
    const Index chunks = ceil_div(bytes, chunk_bytes_);
    const auto chunk_at = [&](Index index) { return piece_of({0, bytes}, chunk_bytes_, index); };
    const auto start = [&](Index index) {
      for (const int peer : peers)
        post(peer, route(peer, chunk_at(index)), chunk_at(index), operation);
    };
    if (chunks > 0) start(0);
    for (Index index = 0; index < chunks; ++index) {
      if (index + 1 < chunks) start(index + 1);
      batches_[slot_of(chunk_at(index))]->finish(operation);
      use(chunk_at(index));
    }
  }

  /// Whole arrays, all at once.
  void send_recv(std::span<const Transfer> sends, std::span<const Transfer> receives);

  /// Room for what `peer` sends in `chunk`, good until that chunk has been used.
  std::byte* staging(int peer, Range chunk) const;
  Index staging_bytes() const { return staging_.bytes(); }

 private:
  static constexpr Index kChunksInFlight = 2;

  Index slot_of(Range chunk) const { return chunk.begin / chunk_bytes_ % kChunksInFlight; }
  void post(int peer, Ends ends, Range chunk, const char* operation);

  /// Of its own, since it runs on another thread than the caller's messages do.
  std::unique_ptr<HostGroup> group_;
  Index chunk_bytes_;
  Buffer staging_;
  std::array<std::unique_ptr<MessageBatch>, kChunksInFlight> batches_;
};

}  // namespace lockstep
