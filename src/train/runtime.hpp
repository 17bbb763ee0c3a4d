#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.hpp"
#include "comm/world.hpp"
#include "core/error.hpp"
#include "kernels/backend.hpp"
#include "optim/options.hpp"

namespace lockstep {

enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda };
enum class TransportChoice : std::uint8_t { automatic, messages };

struct RuntimeOptions {
  DeviceChoice device = DeviceChoice::automatic;
  TransportChoice transport = TransportChoice::automatic;
  /// With 0, this rank's share of the cores that it is bound to.
  Index threads = 0;
  double timeout = World::kDefaultTimeout;
};

struct RankInfo {
  std::string host;
  std::string device;
  std::string processor;
  std::string kernels;
  int threads = 0;
};

/// The back end and the communicator that a command runs on: the one place that chooses them.
class Runtime {
 public:
  /// Collective.
  Runtime(World& world, const RuntimeOptions& options, const Notify& notify);

  const World& world() const { return world_; }
  Device& device() const { return *backend_.device; }
  Stream& stream() const { return device().main_stream(); }
  ModelOps& model_ops() const { return *backend_.model_ops; }
  Communicator& communicator() const { return *communicator_; }
  StepContext step_context() const {
    return {world_, device(), stream(), communicator(), *backend_.optimizer_ops};
  }

  const std::vector<RankInfo>& ranks() const { return ranks_; }

  /// Throws InputError, saying that `what` does not fit and what the `cure` is, unless this rank
  /// can have so many bytes.
  void require_memory(double bytes, const std::string& what, const std::string& cure) const;

 private:
  const World& world_;
  Backend backend_;
  std::unique_ptr<Communicator> communicator_;
  std::vector<RankInfo> ranks_;
  Index memory_per_rank_ = 0;
};

}  // namespace lockstep
