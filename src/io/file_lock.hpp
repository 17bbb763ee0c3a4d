#pragma once

#include <filesystem>

#include "core/file_descriptor.hpp"

namespace lockstep {

/// Keeps other processes out for as long as it lives. However this one ends, the kernel lets go.
class FileLock {
 public:
  /// Creates the file if need be. Throws UsageError if another process holds it.
  explicit FileLock(const std::filesystem::path& path);

  /// False on a file system that has no locks.
  bool is_held() const { return is_held_; }

 private:
  FileDescriptor file_;
  bool is_held_ = false;
};

}  // namespace lockstep
