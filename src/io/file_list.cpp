#include "io/file_list.hpp"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "io/document_index.hpp"
#include "io/input_file.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

bool has_name_among(const fs::path& path, std::initializer_list<const char*> patterns) {
  const std::string name = path.filename().string();
  return std::ranges::any_of(patterns, [&](const char* pattern) {
    return fnmatch(pattern, name.c_str(), FNM_CASEFOLD) == 0;
  });
}

bool is_folder(const fs::path& path) {
  std::error_code unreadable;  // Opening it will name the cause.
  return fs::is_directory(path, unreadable);
}

/// Files and folders at any depth, less hidden ones.
Paths entries_under(const fs::path& folder) {
  Paths entries;
  try {
    std::set<fs::path> visited{fs::canonical(folder)};  // Links can lead in a circle.
    for (fs::recursive_directory_iterator entry(folder,
                                                fs::directory_options::follow_directory_symlink);
         entry != fs::end(entry); ++entry) {
      if (has_name_among(entry->path(), {".*", "__MACOSX"}) ||
          (entry->is_directory() && !visited.insert(fs::canonical(entry->path())).second)) {
        entry.disable_recursion_pending();
      } else {
        entries.push_back(entry->path());
      }
    }
  } catch (const fs::filesystem_error& failure) {
    reject("cannot read all of {}: {}", folder.string(), failure.code().message());
  }
  return entries;
}

Paths glob_matches(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only its expansion of ~ is not safe
  if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

std::string escaped_for_glob(const std::string& path) {
  std::string escaped;
  for (const char letter : path) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

/// glob() takes ** for *.
// NOLINTNEXTLINE(misc-no-recursion): once for each ** in the pattern
void add_matches(const std::string& pattern, std::set<fs::path>& matches) {
  const std::size_t stars = ('/' + pattern + '/').find("/**/");
  if (stars == std::string::npos) {
    std::ranges::move(glob_matches(pattern), std::inserter(matches, matches.end()));
    return;
  }
  const std::string rest = pattern.substr(stars + 2);
  for (const fs::path& top : glob_matches(stars == 0 ? "." : pattern.substr(0, stars))) {
    if (!is_folder(top)) continue;
    Paths folders = rest.empty() ? Paths() : entries_under(top);
    folders.push_back(top / "");
    for (const fs::path& folder : folders) {
      if (is_folder(folder))
        add_matches(escaped_for_glob((folder / "").string()) + (rest.empty() ? "" : rest.substr(1)),
                    matches);
    }
  }
}

/// Sorted by bytes, so that the locale cannot reorder the data.
std::set<fs::path> files_of(const std::string& pattern) {
  std::error_code unreadable;  // Opening the file will name the cause.
  std::set<fs::path> matches;
  if (!is_there(pattern) && is_there(pattern + kMegatronIndexExtension)) {
    matches = {pattern + ".bin"};
  } else if (fs::exists(pattern, unreadable) || pattern.find_first_of("*?[") == std::string::npos) {
    matches = {pattern};
  } else {
    add_matches(pattern, matches);
    require(!matches.empty(), "no file matches {}", pattern);
  }
  std::set<fs::path> files;
  for (const fs::path& match : matches) {
    for (const fs::path& entry : is_folder(match) ? entries_under(match) : Paths{match}) {
      if (!is_folder(entry)) files.insert(entry);
    }
  }
  return files;
}

fs::path resolved(const fs::path& path) {
  std::error_code unreadable;
  return fs::weakly_canonical(fs::absolute(path, unreadable) / "", unreadable);
}

/// Tells the files of runs from data.
class RunFilter {
 public:
  explicit RunFilter(const fs::path& out) : out_(out.empty() ? out : resolved(out) / "") {}

  /// The folder of the run that the file belongs to, if any. Where the data was asked for within a
  /// run's folder, only what a run writes is that run's.
  fs::path run_of(const fs::path& file, const std::string& pattern) {
    fs::path entry = file;
    for (fs::path folder = file.parent_path(); folder != entry;
         entry = std::exchange(folder, folder.parent_path())) {
      if (!is_run(folder)) continue;
      const bool is_asked_for = pattern.starts_with(folder.string());
      const bool is_written =
          has_name_among(entry, {"metrics.jsonl", "batches.jsonl", "summary.json*", "checkpoints",
                                 "model", "model.*", "adapter", "adapter.*", "tensorboard"});
      if (is_written || !is_asked_for) return folder.empty() ? "." : folder;
    }
    return {};
  }

 private:
  bool is_run(const fs::path& folder) {
    const auto [known, is_new] = folders_.try_emplace(folder);
    if (is_new) {
      known->second = resolved(folder.empty() ? "." : folder) / "" == out_ ||
                      (is_there(folder / "metrics.jsonl") && is_there(folder / "batches.jsonl"));
    }
    return known->second;
  }

  fs::path out_;
  std::map<fs::path, bool> folders_;
};

/// An index stands for its tokens, and is dropped if those are listed too.
Paths without_indexes(const Paths& files) {
  const std::set listed(files.begin(), files.end());
  Paths kept;
  for (const fs::path& file : files) {
    const fs::path tokens = fs::path(file).replace_extension(".bin");
    const bool is_index =
        (file.extension() == kOwnIndexExtension || file.extension() == kMegatronIndexExtension) &&
        is_there(tokens);
    if (!is_index || !listed.contains(tokens)) kept.push_back(is_index ? tokens : file);
  }
  return kept;
}

/// A README is text like any other, unless it lies beside tokens or records.
void pass_over_clutter(FileList& list) {
  const auto is_metadata = [](const fs::path& file) {
    return has_name_among(file, {"thumbs.db", "desktop.ini", "meta.pkl", "dataset_info*.json",
                                 "dataset_dict.json", "_SUCCESS"}) ||
           (file.filename() == "state.json" && is_there(file.parent_path() / "dataset_info.json"));
  };
  std::set<fs::path> described;
  for (const fs::path& file : list.files) {
    if (is_metadata(file) ||
        !(has_name_among(file, {"*.bin", "*.npy"}) || is_named_as_records(file)))
      continue;
    for (fs::path folder = file.parent_path(); described.insert(folder).second;)
      folder = folder.parent_path();
  }
  const auto is_clutter = [&](const fs::path& file) {
    return is_metadata(file) ||
           (has_name_among(file, {"readme", "readme.*", "licen[cs]e", "licen[cs]e.*"}) &&
            described.contains(file.parent_path()));
  };
  if (std::ranges::all_of(list.files, is_clutter)) return;
  std::ranges::copy_if(list.files, std::back_inserter(list.passed_over), is_clutter);
  std::erase_if(list.files, is_clutter);
}

}  // namespace

bool is_named_as_records(const fs::path& file) {
  return has_name_among(file, {"*.json", "*.json.*", "*.jsonl", "*.jsonl.*", "*.ndjson", "*.csv",
                               "*.csv.*", "*.tsv", "*.tsv.*", "*.parquet", "*.arrow"});
}

FileList files_named_by(const std::vector<std::string>& paths, const fs::path& out) {
  FileList list;
  RunFilter filter(out);
  std::set<fs::path> runs;
  for (const std::string& pattern : paths) {
    const std::set<fs::path> files = files_of(pattern);
    require(!files.empty() || !filter.run_of(fs::path(pattern) / "model", pattern).empty(),
            "{} holds no files", pattern);
    for (const fs::path& file : files) {
      const fs::path run = filter.run_of(file, pattern);
      if (run.empty()) {
        list.files.push_back(file);
      } else {
        runs.insert(run);
      }
    }
  }
  require(runs.empty() || !list.files.empty(), "{} holds only what a run has written",
          paths.empty() ? "" : paths.front());
  list.files = without_indexes(list.files);
  list.passed_over.assign(runs.begin(), runs.end());
  pass_over_clutter(list);
  return list;
}

}  // namespace lockstep
