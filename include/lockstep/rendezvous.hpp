#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// How ranks find each other when no MPI launcher has started them, as under torchrun.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  /// A host name or IP address at which the other ranks reach this one.
  std::string address = "127.0.0.1";
  /// Where it listens, if that is not `address`: "0.0.0.0" is all interfaces.
  std::optional<std::string> listen_address{};
  /// Called once. Returns each rank's bytes, by rank, and must keep to a time-out of its own.
  std::function<std::vector<std::string>(const std::string&)> all_gather{};
};

}  // namespace lockstep
