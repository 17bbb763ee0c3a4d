#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/tcp/listener.hpp"

namespace lockstep::tcp {

/// Where a rank listens.
struct Peer {
  std::string host;
  std::string port;
  std::uint64_t secret = 0;
};

/// One direction of one channel between this rank and another. It has a connection of its own, so
/// its messages match by their order alone, and one that nobody receives holds up no other.
struct Route {
  Channel channel;
  int peer;
  Direction direction;

  auto operator<=>(const Route&) const = default;
};

/// Of some messages that are waited for together.
struct Completion {
  Index pending = 0;
  /// The rank whose connection has failed, and why.
  std::optional<int> lost{};
  std::string cause{};
};

struct Message {
  void* data;
  Index bytes;
  /// For a send: it is complete only once it has been received.
  bool wants_receipt = false;
};

/// This rank's connections to the others, each made at its first message. Bytes move only inside
/// these calls, which any thread may make, and none of which waits.
class Connections {
 public:
  Connections(Listener& listener, int rank, std::vector<Peer> peers);

  /// Makes room for so many more messages in flight, or with a negative count gives it back.
  void reserve(Index messages);
  void start(const Route& route, const Message& message, Completion& completion);
  /// Moves what it can of all messages. Returns whether those are complete, or one has failed.
  bool test(const Completion& completion);
  /// Forgets those messages. Their routes cannot be used again.
  void cancel(const Completion& completion);
  void close(Channel channel);

  /// By rank. It takes `seconds` only if one is silent.
  std::vector<RankStatus> call_roll(double seconds) const;

 private:
  struct Header {
    Index bytes;
    Index wants_receipt;
  };

  struct Transfer {
    Message message;
    Completion* completion;
    Header header;
    Index moved = 0;
  };

  struct Link {
    Route route;
    FileDescriptor socket{};
    Index greeted = 0;
    std::list<Transfer> queue{};
    std::string failure{};
  };

  bool connect(Link& link);
  static bool advance(const Link& link, Transfer& transfer);
  void advance(Link& link);
  void fail(Link& link, std::string cause);

  Listener& listener_;
  int rank_;
  std::vector<Peer> peers_;
  std::mutex mutex_;
  std::map<Route, Link> links_;
  /// Those with a queue.
  std::vector<Link*> busy_;
  /// Nodes for the queues, so that a steady step allocates none.
  std::list<Transfer> spare_;
  Index reserved_ = 0;
  Index most_reserved_ = 0;
};

}  // namespace lockstep::tcp
