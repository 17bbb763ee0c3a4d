#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "optim/step_context.hpp"
#include "runtime/context_state.hpp"
#include "runtime/gpu_choice.hpp"

namespace lockstep {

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

/// Without its place on the bus.
inline std::string gpu_model_of(const RankInfo& rank) {
  return rank.processor.substr(0, rank.processor.find(" at "));
}

/// A time-out that is not valid is refused later, by all ranks together.
inline StallPolicy stall_policy_of(const WorldOptions& options) {
  return {options.timeout > 0 ? options.timeout : kDefaultTimeout, options.on_stall};
}

using detail::Runtime;

/// What the copies of a World share: the one place that chooses a back end and a transport.
class detail::Runtime {
 public:
  /// Collective.
  Runtime(std::unique_ptr<HostGroup> world, const WorldOptions& options);

  const HostGroup& world() const { return world_; }
  const Notify& notifier() const { return notify_; }
  const Context& context() const { return context_; }
  const Backend& backend() const { return internals_of(context_).backend(); }
  Device& device() const { return internals_of(context_).device(); }
  Stream& stream() const { return internals_of(context_).stream(); }
  ModelOps& model_ops() const { return internals_of(context_).model_ops(); }

  /// Collective. Each optimizer has its own, so that two need no common order of their buckets.
  std::unique_ptr<Communicator> make_communicator() const { return make_communicator(world_); }
  /// For a group that was split from world(), and that outlives it.
  std::unique_ptr<Communicator> make_communicator(const HostGroup& group) const;
  /// For shards within groups of so many ranks.
  std::unique_ptr<Communicator> make_communicator(int shard_ranks) const;
  StepContext step_context(Communicator& communicator) const {
    return {world_, device(), stream(), communicator, *backend().optimizer_ops, backend().sizes};
  }

  const std::vector<RankInfo>& ranks() const { return ranks_; }
  /// "cuda", or "cpu" with the reason if it was not asked for.
  std::string device_choice() const;
  bool on_gpu() const { return gpu_.ordinal.has_value(); }
  /// Whether ranks share a GPU, or a host has more threads than cores. Collective.
  bool is_oversubscribed() const;
  const KernelOptions& kernel_options() const { return internals_of(context_).kernel_options(); }
  bool uses_tf32() const { return kernel_options().tf32; }

  /// Lets a model in `dtype` take the fast paths that prove right here, and reports the others.
  /// Collective.
  void enable_fast_paths(DType dtype) const;
  /// By name, each one's state: that on the first rank where it is not "on". Collective.
  std::vector<std::pair<std::string, std::string>> fast_paths(DType dtype) const;

  /// The bytes that this rank's device would have left. It may be negative.
  double room_beside(MemoryNeed need) const;

  /// Throws MemoryError, saying that `what` does not fit and what the `cure` is, unless this rank
  /// can have so many bytes.
  void require_room(MemoryNeed need, const std::string& what, const std::string& cure) const;
  /// The same, and an allocation that fails later names the cure too.
  void require_memory(MemoryNeed need, const std::string& what, const std::string& cure) const;

  /// This rank's share.
  Index host_bytes_free() const;

 private:
  GpuChoice agree_on_device(const WorldOptions& options);
  Context start_device(const WorldOptions& options) const;
  void note_what_slows_collectives() const;

  std::unique_ptr<HostGroup> owned_world_;
  const HostGroup& world_ = *owned_world_;
  Notify notify_;
  TransportChoice transport_;
  GpuChoice gpu_;
  Context context_;
  std::vector<RankInfo> ranks_;
};

}  // namespace lockstep
