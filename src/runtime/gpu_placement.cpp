#include "runtime/gpu_placement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace lockstep {

GpuPlan plan_gpus(const std::vector<VisibleGpus>& ranks) {
  // Those with the least choice go first.
  std::vector<int> turns(ranks.size());
  std::iota(turns.begin(), turns.end(), 0);
  std::ranges::sort(turns, {}, [&](int rank) { return std::pair(ranks[rank].size(), rank); });

  GpuPlan plan{.ordinals = std::vector<int>(ranks.size()), .sharing = {}};
  std::map<std::string, std::vector<int>> users;
  for (const int rank : turns) {
    const VisibleGpus& visible = ranks[rank];
    const auto gpu = std::ranges::min_element(
        visible, {}, [&](const std::string& name) { return users[name].size(); });
    plan.ordinals[rank] = static_cast<int>(gpu - visible.begin());
    if (!users[*gpu].empty() && plan.sharing.empty()) {
      plan.sharing = fmt::format("rank {} sees {} GPU(s), and would share one with rank {}", rank,
                                 visible.size(), users[*gpu].front());
    }
    users[*gpu].push_back(rank);
  }
  return plan;
}

}  // namespace lockstep
