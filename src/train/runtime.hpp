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
#include "train/gpu_choice.hpp"

namespace lockstep {

enum class TransportChoice : std::uint8_t { automatic, messages };

struct RuntimeOptions {
  DeviceChoice device = DeviceChoice::automatic;
  TransportChoice transport = TransportChoice::automatic;
  /// With 0, this rank's share of the cores that it is bound to.
  Index threads = 0;
  double timeout = World::kDefaultTimeout;
  bool share_gpu = false;
  bool tf32 = false;
};

/// What one rank will need. On the CPU, the two come from the same memory.
struct MemoryNeed {
  double device_bytes = 0;
  double host_bytes = 0;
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
  const Backend& backend() const { return backend_; }
  Device& device() const { return *backend_.device; }
  Stream& stream() const { return device().main_stream(); }
  ModelOps& model_ops() const { return *backend_.model_ops; }
  Communicator& communicator() const { return *communicator_; }
  StepContext step_context() const {
    return {world_, device(), stream(), communicator(), *backend_.optimizer_ops};
  }

  const std::vector<RankInfo>& ranks() const { return ranks_; }
  /// "cuda", or "cpu" with the reason if it was not asked for.
  const std::string& device_choice() const { return device_choice_; }
  bool on_gpu() const { return ranks_.front().device == "cuda"; }
  bool uses_tf32() const { return uses_tf32_; }

  /// Lets a model in `dtype` take the fast paths that prove right here, and reports the others.
  /// Collective.
  void enable_fast_paths(DType dtype) const;

  /// Throws InputError, saying that `what` does not fit and what the `cure` is, unless this rank
  /// can have so many bytes. An allocation that fails later names the cure too.
  void require_memory(MemoryNeed need, const std::string& what, const std::string& cure) const;

 private:
  void start_on_cpu(const RuntimeOptions& options, int threads);
  void start_on_gpu(const RuntimeOptions& options, const GpuChoice& gpu);

  const World& world_;
  Notify notify_;
  Backend backend_;
  std::unique_ptr<Communicator> communicator_;
  std::vector<RankInfo> ranks_;
  std::string device_choice_;
  bool uses_tf32_ = false;
  Index host_memory_per_rank_ = 0;
};

}  // namespace lockstep
