#include "train/runtime.hpp"

#include <algorithm>

#include "comm/host_communicator.hpp"
#include "comm/placement.hpp"
#include "core/host.hpp"

namespace lockstep {

Runtime::Runtime(World& world, const RuntimeOptions& options, const Notify& notify)
    : world_(world) {
  constexpr Index kMostThreads = 4096;
  world.together([&] {
    require(options.device != DeviceChoice::cuda, "--device cuda: this build has no CUDA back end");
    require(options.threads >= 0 && options.threads <= kMostThreads,
            "--threads must be from 1 to {}, or 0 to follow the binding, not {}", kMostThreads,
            options.threads);
    require(options.timeout > 0, "--timeout must be positive, not {}", options.timeout);
  });
  world.set_timeout(options.timeout);

  const int threads = choose_threads(world, static_cast<int>(options.threads), notify);
  backend_ = make_cpu_backend(threads);
  const int group_size = options.transport == TransportChoice::messages ? 1 : 0;
  communicator_ = make_host_communicator(world, {group_size}, notify);
  memory_per_rank_ =
      std::min(available_memory() / std::ssize(world.host_ranks()), address_space_left());

  const auto hosts = world.all_gather(world.host_name());
  const auto processors = world.all_gather(device().name());
  const auto kernels = world.all_gather(backend_.kernels);
  const auto thread_counts = world.all_gather(threads);
  for (int rank = 0; rank < world.size(); ++rank) {
    ranks_.push_back({hosts[rank], "cpu", processors[rank], kernels[rank], thread_counts[rank]});
  }
}

void Runtime::require_memory(double bytes, const std::string& what, const std::string& cure) const {
  require(bytes <= static_cast<double>(memory_per_rank_),
          "{} is too large for memory: a rank needs {}, and {} is free for it; {}", what,
          format_bytes(bytes), format_bytes(memory_per_rank_), cure);
}

}  // namespace lockstep
