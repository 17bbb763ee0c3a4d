#include "runtime/runtime.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "comm/grouped_communicator.hpp"
#include "comm/host_communicator.hpp"
#include "comm/nccl/nccl_communicator.hpp"
#include "core/host.hpp"
#include "kernels/cpu/kernels.hpp"
#include "runtime/placement.hpp"

namespace lockstep {

namespace {

Notify notifier_for(const HostGroup& world, const WorldOptions& options) {
  if (options.notify) return options.notify;
  return world.is_root() ? print_notice : +[](const std::string& /*text*/) {};
}

}  // namespace

Runtime::Runtime(std::unique_ptr<HostGroup> world, const WorldOptions& options)
    : owned_world_(std::move(world)),
      notify_(notifier_for(world_, options)),
      transport_(options.transport),
      gpu_(agree_on_device(options)),
      context_(start_device(options)) {
  note_what_slows_collectives();
  const auto hosts = world_.all_gather(world_.job().host_name());
  const auto processors = world_.all_gather(device().name());
  const auto kernels = world_.all_gather(backend().kernels);
  const auto threads = world_.all_gather(internals_of(context_).threads());
  for (int rank = 0; rank < world_.size(); ++rank) {
    ranks_.push_back(
        {hosts[rank], on_gpu() ? "cuda" : "cpu", processors[rank], kernels[rank], threads[rank]});
  }
}

GpuChoice Runtime::agree_on_device(const WorldOptions& options) {
  constexpr std::array kDevices{"cpu", "cuda", "automatic"};
  const DeviceChoice device = wanted_device(options);
  world_.run_and_sync_errors([&] {
    require_thread_count(options.threads);
    require<OptionError>(options.timeout > 0, "`timeout` must be positive, not {}",
                         options.timeout);
    require<OptionError>(device <= DeviceChoice::automatic,
                         "`device` must be one of its named values");
  });
  world_.require_agreement(
      {fmt::format("`device` {}", kDevices[static_cast<int>(device)]),
       options.context ? "a `context`" : "no `context`",
       transport_ == TransportChoice::messages ? "`transport` messages" : "`transport` automatic",
       fmt::format("`share_gpu` {}", options.share_gpu)});
  const GpuChoice gpu = choose_gpu(world_, options);
  if (gpu.ordinal && transport_ == TransportChoice::messages) {
    throw OptionError("`transport` messages is for `device` cpu; GPUs use NCCL", Reach::all_ranks);
  }
  return gpu;
}

Context Runtime::start_device(const WorldOptions& options) const {
  if (options.context) return *options.context;
  const KernelOptions kernels{
      options.tf32, !options.nondeterministic_attention,
      world_.run_and_sync_errors([&] { return fast_paths_named(options.disable_fast_paths); })};
  if (!on_gpu())
    return make_cpu_context(choose_threads(world_, static_cast<int>(options.threads), notify_),
                            kernels);
  return world_.run_and_sync_errors([&] {
    try {
      return make_gpu_context(gpu_.ordinal.value_or(0), kernels, notify_);
    } catch (const Error& error) {
      reject<DeviceError>("{}; or choose `device` cpu", error.what());
    }
  });
}

void Runtime::note_what_slows_collectives() const {
  if (world_.size() == 1) return;
  if (!on_gpu()) {
    if (world_.job().allows_threads()) return;
    return notify_(
        "MPI was started without MPI_THREAD_MULTIPLE, so reduction cannot overlap backward");
  }
  const bool confined = bound_cores().count() == 1 && permitted_cores().count() > 1;
  if (std::ranges::count(world_.all_gather(confined ? 1 : 0), 1) > 0) {
    notify_(
        "ranks are bound to one core each, which NCCL's threads must share; start with `mpirun "
        "--bind-to none`");
  }
}

std::unique_ptr<Communicator> Runtime::make_communicator(const HostGroup& group) const {
  if (group.size() == 1) return make_lone_communicator(device());
  if (on_gpu()) return cuda::make_nccl_communicator(group, device(), gpu_.shared, notify_);
  return make_host_communicator(group, {transport_ == TransportChoice::messages ? 1 : 0}, notify_);
}

std::unique_ptr<Communicator> Runtime::make_communicator(int shard_ranks) const {
  return make_grouped_communicator(
      world_, shard_ranks, [this](const HostGroup& group) { return make_communicator(group); });
}

std::string Runtime::device_choice() const {
  const std::string& kind = ranks_.front().device;
  return gpu_.obstacle.empty() ? kind : fmt::format("{}, since {}", kind, gpu_.obstacle);
}

bool Runtime::is_oversubscribed() const {
  const std::vector<CoreSet> bound = world_.all_gather(bound_cores() | cpu::pinned_cores());
  CoreSet cores;
  Index threads = 0;
  for (const int rank : world_.host_ranks()) {
    cores |= bound[rank];
    threads += ranks_[rank].threads;
  }
  const auto usable = static_cast<int>(cores.count());
  const bool is_short =
      on_gpu() ? gpu_.shared : threads > std::min(usable, core_quota().value_or(usable));
  return std::ranges::max(world_.all_gather(is_short ? 1 : 0)) > 0;
}

void Runtime::enable_fast_paths(DType dtype) const {
  std::vector<std::string> findings =
      world_.run_and_sync_errors([&] { return model_ops().enable_fast_paths(dtype, stream()); });
  findings.resize(std::ranges::max(world_.all_gather(findings.size())));
  std::set<std::string> told{""};
  for (const std::string& own : findings) {
    for (const std::string& finding : world_.all_gather(own)) {
      if (told.insert(finding).second) notify_(finding);
    }
  }
}

std::vector<std::pair<std::string, std::string>> Runtime::fast_paths(DType dtype) const {
  std::vector<std::pair<std::string, std::string>> states;
  for (const auto& [path, state] : model_ops().fast_paths(dtype)) {
    const std::vector<std::string> all = world_.all_gather(state);
    const auto other = std::ranges::find_if(all, [](const auto& each) { return each != "on"; });
    states.emplace_back(name_of(path), other == all.end() ? "on" : *other);
  }
  return states;
}

Index Runtime::host_bytes_free() const {
  return std::min(available_memory() / std::ssize(world_.host_ranks()), address_space_left());
}

double Runtime::room_beside(MemoryNeed need) const {
  const std::optional<Index> free = device().free_memory();
  if (!free) return static_cast<double>(host_bytes_free()) - need.device_bytes - need.host_bytes;
  const Index share = *free / (gpu_.shared ? std::ssize(world_.host_ranks()) : 1);
  return static_cast<double>(share) - need.device_bytes;
}

void Runtime::require_room(MemoryNeed need, const std::string& what,
                           const std::string& cure) const {
  const auto require_bytes = [&](double bytes, Index free, std::string_view memory) {
    require<MemoryError>(bytes <= static_cast<double>(free),
                         "{} is too large for {}: a rank needs {}, and {} is free for it; {}", what,
                         memory, format_bytes(bytes), format_bytes(free), cure);
  };
  const Index on_host = host_bytes_free();
  if (const std::optional<Index> free = device().free_memory()) {
    require_bytes(need.device_bytes, *free, "GPU memory");
    require_bytes(need.host_bytes, on_host, "the host's memory");
  } else {
    require_bytes(need.device_bytes + need.host_bytes, on_host, "memory");
  }
}

void Runtime::require_memory(MemoryNeed need, const std::string& what,
                             const std::string& cure) const {
  device().set_memory_cure(cure);
  require_room(need, what, cure);
}

}  // namespace lockstep
