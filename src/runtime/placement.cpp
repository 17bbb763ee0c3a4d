#include "runtime/placement.hpp"

#include <algorithm>
#include <vector>

#include "kernels/cpu/kernels.hpp"

namespace lockstep {
namespace {

/// A core that several ranks are bound to counts for each by its fraction.
int fair_share(const HostCores& cores, Index index) {
  double share = 0;
  for (std::size_t core = 0; core < cores.permitted.size(); ++core) {
    if (!cores.bound[index][core]) continue;
    const auto holds_core = [core](const CoreSet& mask) { return mask[core]; };
    share += 1 / static_cast<double>(std::ranges::count_if(cores.bound, holds_core));
  }
  int threads = static_cast<int>(share + 1e-6);
  if (cores.quota) threads = std::min(threads, *cores.quota / static_cast<int>(cores.bound.size()));
  return std::max(threads, 1);
}

}  // namespace

ThreadPlan plan_threads(const HostCores& cores, Index index, int requested) {
  constexpr std::string_view kCure = "start with `mpirun --bind-to none`";
  CoreSet covered;
  for (const CoreSet& mask : cores.bound) covered |= mask;
  const auto used = static_cast<int>(covered.count());
  const auto own = static_cast<int>(cores.bound[index].count());
  const auto permitted = static_cast<int>(cores.permitted.count());
  const int usable = std::min(permitted, cores.quota.value_or(permitted));

  ThreadPlan plan{.threads = requested > 0 ? requested : fair_share(cores, index), .warning = {}};
  if (cores.pinned && std::ranges::count(cores.bound, cores.bound[index]) > 1) {
    plan.warning =
        "OpenMP pins several ranks to the same cores; unset OMP_PROC_BIND and OMP_PLACES";
    return plan;
  }
  if (used >= usable) return plan;
  if (requested > own) {
    plan.warning = fmt::format("{} threads are bound to {} of this host's {} cores; {}", requested,
                               own, usable, kCure);
  } else if (requested == 0) {
    plan.warning = fmt::format("the ranks are bound to {} of this host's {} cores; to use all, {}",
                               used, usable, kCure);
  }
  return plan;
}

void require_thread_count(Index threads) {
  constexpr Index kMostThreads = 4096;
  require<OptionError>(threads >= 0 && threads <= kMostThreads,
                       "`threads` must be from 1 to {}, or 0 to follow the binding, not {}",
                       kMostThreads, threads);
}

int threads_when_alone() {
  const CoreSet own = bound_cores() | cpu::pinned_cores();
  return fair_share({{&own, 1}, own, core_quota()}, 0);
}

int choose_threads(const HostGroup& world, int requested, const Notify& notify) {
  // Where OpenMP pins threads, it has cut this thread's mask down to one place already.
  const CoreSet pinned = cpu::pinned_cores();
  const std::vector<CoreSet> masks = world.all_gather(bound_cores() | pinned);
  std::vector<CoreSet> host_masks;
  for (const int rank : world.host_ranks()) host_masks.push_back(masks[rank]);
  const Index index =
      std::ranges::find(world.host_ranks(), world.rank()) - world.host_ranks().begin();

  const ThreadPlan plan =
      plan_threads({host_masks, permitted_cores(), core_quota(), pinned.any()}, index, requested);
  for (const std::string& warning : world.all_gather(plan.warning)) {
    if (warning.empty()) continue;
    notify(warning);
    break;
  }
  return plan.threads;
}

}  // namespace lockstep
