#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

struct FileList {
  std::vector<std::filesystem::path> files;
  /// What tools leave beside data, and the folders of runs. Shards' indexes are in neither list.
  std::vector<std::filesystem::path> passed_over;
};

/// Each path is a file, a folder, a glob in which ** stands for any folders, or the prefix of
/// Megatron's pair. Folders and globs give their files sorted by name, less hidden ones, and less
/// what a run has written to `out`. Throws InputError for a path that gives none.
FileList files_named_by(const std::vector<std::string>& paths,
                        const std::filesystem::path& out = {});

/// Whether its name is that of a table of records, such as d.csv or d.jsonl.00.
bool is_named_as_records(const std::filesystem::path& file);

}  // namespace lockstep
