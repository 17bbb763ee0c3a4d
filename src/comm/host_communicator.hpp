#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/host_group.hpp"
#include "core/error.hpp"

namespace lockstep {

struct HostTransport {
  /// The ranks of a host share memory in groups of this many: 0 for all, 1 for messages only.
  int group_size = 0;
};

/// Collectives on CPU memory and streams. A rank reads its group's pieces straight from shared
/// memory, and reaches all other ranks by messages. It adds in rank order and in at least fp32.
///
/// Several groups of one size sum and all-gather in two levels, so that a rank exchanges messages
/// with one rank of each other group. Sums of 16-bit values stay flat.
///
/// Collective. If shared memory cannot be had, it tells `notify` once and uses messages.
std::unique_ptr<Communicator> make_host_communicator(const HostGroup& world,
                                                     HostTransport transport, Notify notify);

}  // namespace lockstep
