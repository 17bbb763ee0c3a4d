#pragma once

#include <optional>
#include <span>
#include <string>

#include "comm/host_group.hpp"
#include "core/error.hpp"
#include "core/host.hpp"

namespace lockstep {

struct HostCores {
  /// The affinity mask of each rank on the host.
  std::span<const CoreSet> bound;
  CoreSet permitted;
  std::optional<int> quota;
  /// OpenMP pins each rank's threads, starting from the first core of its mask.
  bool pinned = false;
};

struct ThreadPlan {
  int threads = 1;
  /// What the binding wastes, and its cure; or empty.
  std::string warning;
};

/// Gives the host's rank number `index` its share of the cores that it is bound to, unless
/// `requested` is positive.
ThreadPlan plan_threads(const HostCores& cores, Index index, int requested);

/// Throws OptionError unless `threads` is a count, or 0 to follow the binding.
void require_thread_count(Index threads);
/// For a process that knows of no other rank.
int threads_when_alone();

/// This rank's thread count. Collective. However many ranks have a warning, `notify` gets one.
int choose_threads(const HostGroup& world, int requested, const Notify& notify);

}  // namespace lockstep
