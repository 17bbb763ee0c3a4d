#pragma once

#include <filesystem>

#include "core/file_descriptor.hpp"
#include "lockstep/error.hpp"

namespace lockstep {

/// A folder that a long job writes into. Somebody may remove it, and give its name to another.
class HeldFolder {
 public:
  /// Throws InputError.
  explicit HeldFolder(std::filesystem::path path);

  /// Whether the path still leads to it.
  bool is_in_place() const;
  /// Throws Error unless it does.
  void require_in_place(Reach reach = Reach::this_rank) const;

 private:
  std::filesystem::path path_;
  /// Keeps its inode from being used again.
  FileDescriptor folder_;
};

}  // namespace lockstep
