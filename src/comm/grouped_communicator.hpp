#pragma once

#include <functional>
#include <memory>

#include "comm/communicator.hpp"
#include "comm/host_group.hpp"

namespace lockstep {

using CommunicatorMaker = std::function<std::unique_ptr<Communicator>(const HostGroup&)>;

/// For data that is sharded within groups of `group_size` neighbouring ranks, and replicated across
/// them, as in PyTorch's HSDP. A piece is for each rank of a group, sums are over the whole world,
/// and sizes must still be multiples of the world's. Collective.
std::unique_ptr<Communicator> make_grouped_communicator(const HostGroup& world, int group_size,
                                                        const CommunicatorMaker& make);

}  // namespace lockstep
