#include "train/step_set.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep {

void StepSet::add(Range steps) {
  const auto first = std::ranges::lower_bound(ranges_, steps.begin, {}, &Range::end);
  const auto last = std::ranges::upper_bound(ranges_, steps.end, {}, &Range::begin);
  if (first < last)
    steps = {std::min(steps.begin, first->begin), std::max(steps.end, (last - 1)->end)};
  ranges_.insert(ranges_.erase(first, last), steps);
}

bool StepSet::contains(Index step) const {
  const auto range = std::ranges::upper_bound(ranges_, step, {}, &Range::end);
  return range != ranges_.end() && range->begin <= step;
}

std::string StepSet::text() const {
  std::string text;
  for (const auto [begin, end] : ranges_) {
    text += fmt::format("{}{}", text.empty() ? "" : ",", begin);
    if (end > begin + 1) text += fmt::format("-{}", end - 1);
  }
  return text;
}

}  // namespace lockstep
