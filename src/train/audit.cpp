#include "train/audit.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <utility>

namespace lockstep {
namespace {

std::string describe_audit(const Runtime& runtime, Index step, std::span<const int> odd_ranks) {
  constexpr std::size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (const int rank : odd_ranks.first(std::min(odd_ranks.size(), kMostNamed))) {
    const RankInfo& info = runtime.ranks()[rank];
    names.push_back(fmt::format("rank {} (host {}, {})", rank, info.host, info.processor));
  }
  if (odd_ranks.size() > kMostNamed)
    names.push_back(fmt::format("{} more", odd_ranks.size() - kMostNamed));
  const bool has_majority = std::ssize(odd_ranks) < runtime.world().size();
  return fmt::format(
      "the audit after step {} failed: from the same micro-batch, {} computed {}. Steps since the "
      "last checkpoint may be wrong, and are not saved",
      step, fmt::join(names, " and "),
      has_majority ? "another gradient than the other ranks" : "different gradients");
}

}  // namespace

AuditError::AuditError(const Runtime& runtime, Index step, std::vector<int> odd_ranks)
    : Error(describe_audit(runtime, step, odd_ranks), Reach::all_ranks),
      odd_ranks_(std::move(odd_ranks)) {}

std::string obstacle_to_audits(const Runtime& runtime, DType dtype) {
  const HostGroup& world = runtime.world();
  if (world.size() == 1) return "one rank has no other to compare with";
  const RankInfo& own = runtime.ranks()[world.rank()];
  std::string kernels = own.kernels + (runtime.on_gpu() ? gpu_model_of(own) : "");
  for (const auto& [path, state] : runtime.model_ops().fast_paths(dtype))
    kernels += state.starts_with("off") ? '0' : '1';
  const std::vector<std::string> all = world.all_gather(kernels);
  if (std::ranges::count(all, kernels) < world.size()) return "the ranks run unlike kernels";
  const int at_random = runtime.kernel_options().deterministic_attention ? 0 : 1;
  return std::ranges::max(world.all_gather(at_random)) > 0 ? "attention is not deterministic" : "";
}

}  // namespace lockstep
