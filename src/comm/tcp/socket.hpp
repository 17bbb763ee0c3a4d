#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <span>
#include <string>

#include "core/file_descriptor.hpp"
#include "core/index.hpp"

// TCP sockets that never block. Each call throws Error with the system's reason.

namespace lockstep::tcp {

struct Endpoint {
  sockaddr_storage address{};
  socklen_t length = 0;
};

Endpoint resolve(const std::string& host, const std::string& port);

/// On a port that the system picks.
FileDescriptor listen_on(const std::string& host);
std::string port_of(const FileDescriptor& socket);
/// One that is not open, if nobody is calling.
FileDescriptor accept_from(const FileDescriptor& listening);
/// Until it is connected, the socket takes no bytes.
FileDescriptor start_connecting(const Endpoint& peer);

enum class Direction : bool { in, out };

/// Moves what it can of `parts`, beyond their first `done` bytes, and adds that to `done`. Returns
/// whether all has been moved. There may be two parts at most.
bool move_bytes(const FileDescriptor& socket, Direction direction, std::span<const iovec> parts,
                Index& done);

template <class T>
bool move_value(const FileDescriptor& socket, Direction direction, T& value, Index& done) {
  const iovec part{&value, sizeof value};
  return move_bytes(socket, direction, {&part, 1}, done);
}

/// Rank 0 hears from every rank, which the usual limit of 1,024 open files would not allow.
void raise_open_file_limit();

}  // namespace lockstep::tcp
