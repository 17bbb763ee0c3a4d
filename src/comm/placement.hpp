#pragma once

#include <optional>
#include <span>
#include <string>

#include "comm/world.hpp"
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

/// This rank's thread count. Collective. However many ranks have a warning, `notify` gets one.
int choose_threads(const World& world, int requested, const Notify& notify);

}  // namespace lockstep
