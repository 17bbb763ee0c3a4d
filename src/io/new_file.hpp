#pragma once

#include <filesystem>
#include <string_view>

#include "core/file_descriptor.hpp"
#include "core/index.hpp"

namespace lockstep {

/// A file to write, without buffering. It never replaces another. Errors name the file.
class NewFile {
 public:
  explicit NewFile(std::filesystem::path path);
  /// Goes on from the first `kept` bytes of one that may exist, and drops the rest.
  NewFile(std::filesystem::path path, Index kept);

  void write(std::string_view bytes);
  /// Sets the disk to work on what has been written, so that sync() has less to wait for.
  void start_sync();
  /// Returns once all that was written is on the disk.
  void sync();

 private:
  std::filesystem::path path_;
  FileDescriptor file_;
};

void write_new_file(const std::filesystem::path& path, std::string_view bytes);

/// Durably, with any parents that are missing. Throws InputError.
void make_folder(const std::filesystem::path& path);
/// Durably.
void rename_path(const std::filesystem::path& from, const std::filesystem::path& to);
/// With all that it holds, if it exists.
void remove_path(const std::filesystem::path& path);

/// Where to build a file or folder that must appear at `path` whole or not at all.
std::filesystem::path draft_of(const std::filesystem::path& path);
/// Renames the draft, whose files have been synced, to `path`, durably.
void publish(const std::filesystem::path& path);
/// Through a draft, so that the old file stays until the new one is whole.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

/// Removes what was published, if anything, so that no part of it is ever left under its name.
void retract(const std::filesystem::path& path);

}  // namespace lockstep
