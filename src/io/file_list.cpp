#include "io/file_list.hpp"

#include <glob.h>

#include <algorithm>
#include <iterator>
#include <memory>
#include <set>

#include "core/error.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> matches_of(const std::string& pattern) {
  std::error_code unreadable;  // Opening the file will name the cause.
  if (fs::exists(pattern, unreadable) || pattern.find_first_of("*?[") == std::string::npos) {
    return {pattern};
  }
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
  const int status =
      glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);  // NOLINT(concurrency-mt-unsafe)
  require(status == 0, "no file matches {}", pattern);
  std::vector<fs::path> matches(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::ranges::sort(matches);  // By bytes, so that the locale cannot reorder the data.
  return matches;
}

std::vector<fs::path> files_under(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};

  std::vector<fs::path> files;
  try {
    std::set<fs::path> visited{fs::canonical(path)};  // Links can lead in a circle.
    for (fs::recursive_directory_iterator entry(path,
                                                fs::directory_options::follow_directory_symlink);
         entry != fs::end(entry); ++entry) {
      const bool hidden = entry->path().filename().string().starts_with('.');
      if (!entry->is_directory()) {
        if (!hidden) files.push_back(entry->path());
      } else if (hidden || !visited.insert(fs::canonical(entry->path())).second) {
        entry.disable_recursion_pending();
      }
    }
  } catch (const fs::filesystem_error& failure) {
    reject("cannot read all of {}: {}", path.string(), failure.code().message());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::vector<fs::path> files_named_by(const std::vector<std::string>& paths) {
  std::vector<fs::path> files;
  for (const std::string& pattern : paths) {
    const std::size_t before = files.size();
    for (const fs::path& match : matches_of(pattern))
      std::ranges::move(files_under(match), std::back_inserter(files));
    require(files.size() > before, "{} holds no files", pattern);
  }
  return files;
}

}  // namespace lockstep
