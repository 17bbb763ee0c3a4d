#pragma once

#include <memory>

#include "comm/host_group.hpp"
#include "comm/mpi/mpi.hpp"

namespace lockstep {

/// A new job of the ranks of `comm`, on a duplicate of it. Collective. Unless `policy` has a
/// handler, a blocking call that stalls ends in MPI_Abort.
std::unique_ptr<HostGroup> make_mpi_group(MPI_Comm comm = MPI_COMM_WORLD,
                                          const StallPolicy& policy = {});

}  // namespace lockstep
