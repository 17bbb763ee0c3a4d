#pragma once

#include <memory>

#include "comm/host_group.hpp"
#include "lockstep/rendezvous.hpp"

namespace lockstep {

/// A new job whose messages go over TCP, for ranks that no MPI launcher has started. Collective.
/// Only ranks that exchange something are connected: for the collectives, about 2 log2(W) each.
std::unique_ptr<HostGroup> make_tcp_group(const Rendezvous& rendezvous,
                                          const StallPolicy& policy = {});

}  // namespace lockstep
