#pragma once

#include <mpi.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/context.hpp"
#include "lockstep/rendezvous.hpp"

namespace lockstep {

enum class DeviceChoice : std::uint8_t {
  cpu,
  /// A GPU of its own for each rank.
  cuda,
  /// The same, or the CPU if no rank has one.
  automatic,
};

enum class TransportChoice : std::uint8_t {
  /// NCCL between GPUs. Between CPUs, shared memory within a host, and messages beyond it.
  automatic,
  messages,
};

struct WorldOptions {
  DeviceChoice device = DeviceChoice::cpu;
  /// Per CPU rank. With 0, its share of the cores that it is bound to.
  Index threads = 0;
  /// Lets a GPU round the operands of the layers' fp32 matmuls to TF32.
  bool tf32 = false;
  /// One to use as it is, in place of the three options above.
  std::optional<Context> context{};

  TransportChoice transport = TransportChoice::automatic;
  /// Seconds that a rank may wait for the others.
  double timeout = 600;
  /// A wait that is too long throws, unless it is inside a blocking call of MPI or NCCL, at
  /// start-up or shutdown. Then another thread prints the cause and calls this, which must end the
  /// process. If empty, the job is aborted.
  std::function<void(const std::string&)> on_stall{};
  /// Lets ranks share a GPU, which is slow and is for tests.
  bool share_gpu = false;
  /// Hears of what costs speed, such as unused cores. If empty, rank 0 prints that to stderr.
  std::function<void(const std::string&)> notify{};

  // For the layers' kernels. A `context` has its own, and these are then not used.

  /// Names of fast paths, such as "gelu-epilogue", whose work is to take the plain path.
  std::vector<std::string> disable_fast_paths{};
  /// Lets attention's backward on a GPU add in any order. It then needs no workspace that grows
  /// with the square of the sequence, and no run gives the same bits twice.
  bool nondeterministic_attention = false;
};

/// The ranks that train together, and the device of this one. Copies are the same world.
class World {
 public:
  /// Collective. It works on a duplicate of `comm`. If MPI has not been started, it starts it, and
  /// ends it when the program exits with status 0.
  explicit World(MPI_Comm comm = MPI_COMM_WORLD, const WorldOptions& options = {});
  /// Collective. It starts no MPI: what would be MPI's messages go over TCP.
  explicit World(const Rendezvous& rendezvous, const WorldOptions& options = {});

  int rank() const;
  int size() const;
  /// The ranks on this host, this one included, in ascending order.
  const std::vector<int>& host_ranks() const;
  const Context& context() const;

  /// Collective. Returns rank 0's bytes.
  std::string broadcast(std::string bytes) const;
  /// Collective. Returns each rank's bytes.
  std::vector<std::string> all_gather(const std::string& bytes) const;
  /// Collective. Leaves the same sums over the ranks on all of them. It is for metrics: the values
  /// travel between hosts' memories, and not by NCCL.
  void sum(std::span<double> values) const;
  /// Collective.
  void barrier() const;

 private:
  friend struct detail::Access;

  std::shared_ptr<detail::Runtime> runtime_;
};

}  // namespace lockstep
