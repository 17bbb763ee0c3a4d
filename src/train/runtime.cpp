#include "train/runtime.hpp"

#include <algorithm>
#include <set>

#include "comm/host_communicator.hpp"
#include "comm/placement.hpp"
#include "core/host.hpp"
#include "cuda/gpu_platform.hpp"

namespace lockstep {

Runtime::Runtime(World& world, const RuntimeOptions& options, const Notify& notify)
    : world_(world), notify_(notify) {
  constexpr Index kMostThreads = 4096;
  world.together([&] {
    require(options.threads >= 0 && options.threads <= kMostThreads,
            "--threads must be from 1 to {}, or 0 to follow the binding, not {}", kMostThreads,
            options.threads);
    require(options.timeout > 0, "--timeout must be positive, not {}", options.timeout);
  });
  world.set_timeout(options.timeout);

  const GpuChoice gpu = choose_gpu(world, options.device, options.share_gpu);
  const std::string kind = gpu.ordinal ? "cuda" : "cpu";
  const int threads =
      gpu.ordinal ? 1 : choose_threads(world, static_cast<int>(options.threads), notify);
  gpu.ordinal ? start_on_gpu(options, gpu) : start_on_cpu(options, threads);
  device_choice_ = gpu.obstacle.empty() ? kind : fmt::format("{}, since {}", kind, gpu.obstacle);
  host_memory_per_rank_ =
      std::min(available_memory() / std::ssize(world.host_ranks()), address_space_left());

  const auto hosts = world.all_gather(world.host_name());
  const auto processors = world.all_gather(device().name());
  const auto kernels = world.all_gather(backend_.kernels);
  const auto thread_counts = world.all_gather(threads);
  for (int rank = 0; rank < world.size(); ++rank) {
    ranks_.push_back({hosts[rank], kind, processors[rank], kernels[rank], thread_counts[rank]});
  }
}

void Runtime::start_on_cpu(const RuntimeOptions& options, int threads) {
  backend_ = make_cpu_backend(threads);
  const int group_size = options.transport == TransportChoice::messages ? 1 : 0;
  communicator_ = make_host_communicator(world_, {group_size}, notify_);
}

void Runtime::start_on_gpu(const RuntimeOptions& options, const GpuChoice& gpu) {
  backend_ = world_.together([&] {
    require(options.transport == TransportChoice::automatic,
            "--transport messages is for --device cpu; GPUs use NCCL");
    try {
      return cuda::make_backend({.ordinal = gpu.ordinal.value_or(0), .tf32 = options.tf32},
                                notify_);
    } catch (const Error& error) {
      reject("{}; or say --device cpu", error.what());
    }
  });
  uses_tf32_ = options.tf32;
  const bool confined = bound_cores().count() == 1 && permitted_cores().count() > 1;
  if (world_.size() > 1 && std::ranges::count(world_.all_gather(confined ? 1 : 0), 1) > 0) {
    notify_(
        "ranks are bound to one core each, which NCCL's threads must share; start with `mpirun "
        "--bind-to none`");
  }
  communicator_ = world_.size() == 1 ? make_lone_communicator(device())
                                     : cuda::make_nccl_communicator(world_, device(), gpu.shared);
}

void Runtime::enable_fast_paths(DType dtype) const {
  std::vector<std::string> findings =
      world_.together([&] { return model_ops().enable_fast_paths(dtype, stream()); });
  findings.resize(std::ranges::max(world_.all_gather(findings.size())));
  std::set<std::string> told{""};
  for (const std::string& own : findings) {
    for (const std::string& finding : world_.all_gather(own)) {
      if (told.insert(finding).second) notify_(finding);
    }
  }
}

void Runtime::require_memory(MemoryNeed need, const std::string& what,
                             const std::string& cure) const {
  const auto require_room = [&](double bytes, Index free, std::string_view memory) {
    require(bytes <= static_cast<double>(free),
            "{} is too large for {}: a rank needs {}, and {} is free for it; {}", what, memory,
            format_bytes(bytes), format_bytes(free), cure);
  };
  device().set_memory_cure(cure);
  if (const std::optional<Index> free = device().free_memory()) {
    require_room(need.device_bytes, *free, "GPU memory");
    require_room(need.host_bytes, host_memory_per_rank_, "the host's memory");
  } else {
    require_room(need.device_bytes + need.host_bytes, host_memory_per_rank_, "memory");
  }
}

}  // namespace lockstep
