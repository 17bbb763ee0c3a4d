#pragma once

#include <memory>

#include "comm/communicator.hpp"
#include "comm/host_group.hpp"
#include "core/error.hpp"

namespace lockstep::cuda {

/// Collectives on the memory and streams of a GPU. Collective. NCCL has no
/// time-outs, so a thread watches it: after an error, or a collective that outlasts the world's
/// time-out, every wait for the device throws.
///
/// With `share_gpus`, ranks pose to NCCL as separate hosts, which is slow and is for tests alone.
std::unique_ptr<Communicator> make_nccl_communicator(const HostGroup& world, Device& device,
                                                     bool share_gpus, const Notify& notify);

}  // namespace lockstep::cuda
