#include "comm/tcp/socket.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "core/error.hpp"
#include "core/host.hpp"

namespace lockstep::tcp {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void check_call(bool has_worked, std::string_view action) {
  if (!has_worked) throw Error(fmt::format("cannot {}: {}", action, describe_errno(errno)));
}

const sockaddr* address_of(const Endpoint& endpoint) {
  return reinterpret_cast<const sockaddr*>(&endpoint.address);
}

/// Accepted sockets inherit its options.
FileDescriptor open_socket(const Endpoint& endpoint) {
  FileDescriptor opened(socket(endpoint.address.ss_family, SOCK_STREAM | kSocketFlags, 0));
  check_call(opened.is_open(), "open a socket");
  const int on = 1;
  check_call(setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0,
             "set up a socket");
  return opened;
}

}  // namespace

Endpoint resolve(const std::string& host, const std::string& port) {
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), port.c_str(), &wanted, &found);
  require<Error>(status == 0, "cannot find the address of '{}': {}", host, gai_strerror(status));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> list(found, freeaddrinfo);
  Endpoint endpoint{.length = list->ai_addrlen};
  std::memcpy(&endpoint.address, list->ai_addr, list->ai_addrlen);
  return endpoint;
}

FileDescriptor listen_on(const std::string& host) {
  const Endpoint own = resolve(host, "0");
  FileDescriptor listening = open_socket(own);
  check_call(bind(listening.get(), address_of(own), own.length) == 0 &&
                 listen(listening.get(), SOMAXCONN) == 0,
             "listen on " + host);
  return listening;
}

std::string port_of(const FileDescriptor& socket) {
  Endpoint own{.length = sizeof own.address};
  std::array<char, NI_MAXSERV> port{};
  check_call(
      getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own.address), &own.length) == 0 &&
          getnameinfo(address_of(own), own.length, nullptr, 0, port.data(), port.size(),
                      NI_NUMERICSERV) == 0,
      "read a socket's port");
  return port.data();
}

FileDescriptor accept_from(const FileDescriptor& listening) {
  FileDescriptor accepted(accept4(listening.get(), nullptr, nullptr, kSocketFlags));
  check_call(accepted.is_open() || errno == EAGAIN || errno == ECONNABORTED, "accept a connection");
  return accepted;
}

FileDescriptor start_connecting(const Endpoint& peer) {
  FileDescriptor connecting = open_socket(peer);
  check_call(connect(connecting.get(), address_of(peer), peer.length) == 0 || errno == EINPROGRESS,
             "connect");
  return connecting;
}

bool move_bytes(const FileDescriptor& socket, Direction direction, std::span<const iovec> parts,
                Index& done) {
  for (;;) {
    std::array<iovec, 2> rest{};
    msghdr message{};
    message.msg_iov = rest.data();
    std::size_t behind = done;
    for (const auto& [data, bytes] : parts) {
      if (behind < bytes)
        rest.at(message.msg_iovlen++) = {static_cast<std::byte*>(data) + behind, bytes - behind};
      behind -= std::min(behind, bytes);
    }
    if (message.msg_iovlen == 0) return true;
    const ssize_t moved = direction == Direction::out
                              ? sendmsg(socket.get(), &message, MSG_NOSIGNAL)
                              : recvmsg(socket.get(), &message, 0);
    if (moved < 0 && errno == EAGAIN) return false;
    check_call(moved >= 0, direction == Direction::out ? "send" : "receive");
    require<Error>(moved > 0, "it has closed the connection");
    done += moved;
  }
}

void raise_open_file_limit() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);  // If it fails, so may a later call, with its own message.
}

}  // namespace lockstep::tcp
