#include "optim/verify/gradient_audit.hpp"

#include <algorithm>
#include <map>
#include <ranges>

namespace lockstep {

GradientAudit::GradientAudit(const Storage& storage)
    : storage_(storage),
      context_(storage.context()),
      words_(context_.device, context_.stream, std::vector<std::uint64_t>(kChecksumWords)) {}

void GradientAudit::add(Index bucket) {
  const Range whole = context_.layout.bucket(bucket);
  for (const ParamId id : context_.layout.tensors_in(whole)) {
    const Range part = intersect(whole, context_.layout.elements_of(id));
    const TensorView gradient = part.empty() ? TensorView{} : storage_.gradients(id, part);
    if (gradient.is_given()) context_.ops.checksum({gradient, words_.data()}, context_.stream);
  }
}

std::vector<int> GradientAudit::find_odd_ranks() {
  std::uint64_t own = 0;
  for (const std::uint64_t word : words_.download(context_.stream))
    own = Random::scramble(own + word);
  context_.stream.zero(words_.data(), bytes_of<std::uint64_t>(kChecksumWords));

  const std::vector<std::uint64_t> checksums = context_.world.all_gather(own);
  std::map<std::uint64_t, int> votes;
  for (const std::uint64_t checksum : checksums) ++votes[checksum];
  const int most = std::ranges::max(std::views::values(votes));
  const bool is_tie = std::ranges::count(std::views::values(votes), most) > 1;
  std::vector<int> odd;
  for (int rank = 0; rank < context_.world.size(); ++rank) {
    if (is_tie || votes[checksums[rank]] < most) odd.push_back(rank);
  }
  return odd;
}

}  // namespace lockstep
