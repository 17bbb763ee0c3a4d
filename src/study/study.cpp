#include "study/study.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "study/option_sweep.hpp"
#include "train/run_folder.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool has_logged_a_step(const fs::path& folder) {
  return FileStamp::of(RunFolder::metrics_file(folder)).size > 0;
}

void add_sweep(Study& study, const fs::path& folder, std::set<fs::path>& seen) {
  for (const Json& row : OptionSweep::rows_in(folder / kSweepFile)) {
    const fs::path path = folder / row["run"].get<std::string>();
    if (!has_logged_a_step(path) || !seen.insert(fs::canonical(path)).second) continue;
    RunLog& run = study.runs.emplace_back(path);
    for (const auto& [option, value] : row["varied"].items()) {
      std::string name = option;
      std::ranges::replace(name, '-', '_');
      run.settings[name] = value;
      if (std::ranges::count(study.varied, name) == 0) study.varied.push_back(name);
    }
  }
}

/// Only a few levels deep, so that a home folder is not searched to its end.
// NOLINTNEXTLINE(misc-no-recursion): folders nest
void search(Study& study, const fs::path& folder, int depth, std::set<fs::path>& seen) {
  constexpr int kDeepest = 4;
  std::error_code unreadable;
  if (!seen.insert(fs::weakly_canonical(folder, unreadable)).second) return;
  if (is_there(folder / kScaleFile)) {
    study.rank_sweeps.push_back({folder.string(), RankSweep::read(folder / kScaleFile)});
    return;
  }
  if (has_logged_a_step(folder)) {
    study.runs.emplace_back(folder);
    return;
  }
  if (is_there(folder / kSweepFile)) add_sweep(study, folder, seen);
  std::set<fs::path> within;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    if (depth < kDeepest && entry.is_directory(unreadable)) within.insert(entry.path());
  }
  for (const fs::path& each : within) search(study, each, depth + 1, seen);
}

/// For each run, the number of the first that has its value.
std::vector<std::size_t> partition_by(const std::vector<RunLog>& runs, const std::string& setting) {
  std::map<Json, std::size_t> firsts;
  std::vector<std::size_t> parts;
  parts.reserve(runs.size());
  for (const RunLog& run : runs)
    parts.push_back(
        firsts.try_emplace(run.settings.value(setting, Json()), parts.size()).first->second);
  return parts;
}

}  // namespace

Study Study::find_in(const std::vector<std::string>& folders) {
  Study study;
  std::set<fs::path> seen;
  for (const std::string& folder : folders) {
    std::error_code unreadable;
    const bool is_repeated = seen.contains(fs::weakly_canonical(folder, unreadable));
    const std::size_t before = study.runs.size() + study.rank_sweeps.size();
    search(study, folder, 0, seen);
    // Reading it as a run names the cause.
    if (!is_repeated && study.runs.size() + study.rank_sweeps.size() == before &&
        !std::ranges::any_of(study.runs,
                             [&](const RunLog& run) { return run.name.starts_with(folder + "/"); }))
      study.runs.emplace_back(folder);
  }
  return study;
}

std::vector<std::string> Study::differing_settings() const {
  std::map<std::string, std::set<Json>> values;
  for (const RunLog& run : runs) {
    for (const auto& [name, value] : run.settings.items()) values[name].insert(value);
  }
  std::vector<std::string> names = varied;
  for (const auto& [name, each] : values) {
    if (std::ranges::count(varied, name) == 0) names.push_back(name);
  }
  std::erase_if(names, [&](const std::string& name) { return values[name].size() < 2; });
  return names;
}

std::vector<std::string> Study::swept_settings() const {
  std::vector<std::string> names = differing_settings();
  // A default may follow another setting, as min_lr does lr, and heads the width.
  for (const char* leader : {"model", "width", "lr"}) {
    if (std::erase(names, leader) > 0) names.insert(names.begin(), leader);
  }
  std::set<std::vector<std::size_t>> partitions;
  std::vector<std::string> swept;
  for (const std::string& name : names) {
    if (varied.empty() ? partitions.insert(partition_by(runs, name)).second
                       : std::ranges::count(varied, name) > 0)
      swept.push_back(name);
  }
  return swept;
}

}  // namespace lockstep
