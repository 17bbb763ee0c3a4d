#pragma once

#include <filesystem>
#include <string_view>

#include "core/file_descriptor.hpp"

namespace lockstep {

/// A file to write, without buffering. It never replaces another. Errors name the file.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);

  void write(std::string_view bytes);
  /// Returns once all that was written is on the disk.
  void sync();

 private:
  std::filesystem::path path_;
  FileDescriptor file_;
};

void write_new_file(const std::filesystem::path& path, std::string_view bytes);

/// Where to build a file or folder that must appear at `path` whole or not at all.
std::filesystem::path draft_of(const std::filesystem::path& path);
/// Renames the draft, whose files have been synced, to `path`, durably.
void publish(const std::filesystem::path& path);

}  // namespace lockstep
