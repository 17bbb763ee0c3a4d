#include "kernels/fast_paths.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

std::set<FastPath> fast_paths_named(std::span<const std::string> names) {
  std::set<FastPath> paths;
  for (const std::string& name : names) {
    const auto* found = std::ranges::find(kFastPathNames, name);
    require<OptionError>(found != kFastPathNames.end(), "`disable_fast_paths` takes {}, not '{}'",
                         fmt::join(kFastPathNames, ", "), name);
    paths.insert(static_cast<FastPath>(found - kFastPathNames.begin()));
  }
  return paths;
}

bool FastPathTable::is_on(FastPath path, DType dtype) const {
  const auto entry = entries_.find({dtype, path});
  return entry != entries_.end() && entry->second.is_on;
}

bool FastPathTable::is_always_taken(FastPath path, DType dtype) const {
  return is_on(path, dtype) && entries_.at({dtype, path}).state == "on";
}

std::vector<FastPathStatus> FastPathTable::statuses(DType dtype) const {
  std::vector<FastPathStatus> all;
  for (const auto& [key, entry] : entries_) {
    if (key.first == dtype) all.push_back({key.second, entry.state});
  }
  return all;
}

}  // namespace lockstep
