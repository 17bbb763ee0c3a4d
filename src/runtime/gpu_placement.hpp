#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// The GPUs that one rank sees, in its own order, by names that are unique in the whole job.
using VisibleGpus = std::vector<std::string>;

struct GpuPlan {
  /// By rank, a position among the GPUs that it sees.
  std::vector<int> ordinals;
  /// Names two ranks that have to share a GPU, and what the first of them sees; or is empty.
  std::string sharing;
};

/// Gives each rank the least used of the GPUs that it sees, of which it needs at least one. Going
/// by names, it needs to know nothing of hosts, or of how a launcher dealt out ranks and GPUs.
GpuPlan plan_gpus(const std::vector<VisibleGpus>& ranks);

}  // namespace lockstep
