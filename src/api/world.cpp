#include "lockstep/world.hpp"

#include "comm/mpi/mpi_group.hpp"
#include "comm/tcp/tcp_group.hpp"
#include "runtime/runtime.hpp"

namespace lockstep {

World::World(MPI_Comm comm, const WorldOptions& options) {
  start_mpi_until_exit(stall_policy_of(options));
  runtime_ = std::make_shared<Runtime>(make_mpi_group(comm, stall_policy_of(options)), options);
}

World::World(const Rendezvous& rendezvous, const WorldOptions& options)
    : runtime_(std::make_shared<Runtime>(make_tcp_group(rendezvous, stall_policy_of(options)),
                                         options)) {}

int World::rank() const { return runtime_->world().rank(); }
int World::size() const { return runtime_->world().size(); }
const std::vector<int>& World::host_ranks() const { return runtime_->world().host_ranks(); }
const Context& World::context() const { return runtime_->context(); }

std::string World::broadcast(std::string bytes) const {
  return runtime_->world().broadcast(std::move(bytes));
}

std::vector<std::string> World::all_gather(const std::string& bytes) const {
  return runtime_->world().all_gather(bytes);
}

void World::sum(std::span<double> values) const {
  runtime_->world().require_agreement({fmt::format("a sum of {} value(s)", values.size())});
  runtime_->world().sum(values);
}

void World::barrier() const { runtime_->world().barrier(); }

}  // namespace lockstep
