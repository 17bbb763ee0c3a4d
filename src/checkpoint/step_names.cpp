#include "checkpoint/step_names.hpp"

#include <algorithm>
#include <charconv>

#include "core/error.hpp"

namespace lockstep::checkpoint {

constexpr std::string_view kStepPrefix = "step-";

std::string name_for(Index step) { return fmt::format("{}{:08}", kStepPrefix, step); }

std::vector<Index> steps_in(const std::filesystem::path& folder, std::string_view suffix) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  const bool is_absent =
      error == std::errc::no_such_file_or_directory || error == std::errc::not_a_directory;
  require(!error || is_absent, "cannot read {}: {}", folder.string(), error.message());
  std::vector<Index> steps;
  for (const std::filesystem::directory_entry& entry : entries) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kStepPrefix)) continue;
    Index step = -1;
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (step >= 0 && name == name_for(step).append(suffix)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

}  // namespace lockstep::checkpoint
