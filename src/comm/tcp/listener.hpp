#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "comm/job.hpp"
#include "comm/tcp/socket.hpp"

namespace lockstep::tcp {

/// Keeps apart the messages of different groups between the same two ranks.
using Channel = std::int64_t;
/// A connection on this one gets the listener's RankStatus, and is closed.
inline constexpr Channel kRollCallChannel = -1;

/// The first bytes of every connection.
struct Greeting {
  /// The listener's, which only its job's ranks have been told.
  std::uint64_t secret;
  Channel channel;
  std::int64_t caller;
};

/// A thread that accepts the other ranks' connections, and answers their roll calls.
class Listener {
 public:
  Listener(const std::string& host, const Job& job);

  std::string port() const { return port_of(socket_); }
  std::uint64_t secret() const { return secret_; }
  /// One that is not open, if that rank has yet to connect.
  FileDescriptor take(Channel channel, int caller);

 private:
  struct Caller {
    FileDescriptor socket;
    Greeting greeting{};
    Index received = 0;
  };

  void serve(const std::stop_token& stop) noexcept;
  /// False while its greeting is not whole.
  bool deal_with(Caller& caller);

  const Job& job_;
  FileDescriptor socket_;
  std::uint64_t secret_;
  std::mutex mutex_;
  std::map<std::pair<Channel, std::int64_t>, FileDescriptor> accepted_;
  std::string failure_;
  std::jthread thread_;
};

}  // namespace lockstep::tcp
