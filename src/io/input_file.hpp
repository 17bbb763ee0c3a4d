#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "core/file_descriptor.hpp"
#include "core/index.hpp"
#include "lockstep/error.hpp"

namespace lockstep {

/// A file may be sound, but cannot be read now: for want of permission or of memory, say.
class AccessError : public InputError {
 public:
  using InputError::InputError;
};

/// A link that leads nowhere is there too, so that opening it names the fault.
bool is_there(const std::filesystem::path& path);

/// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// By `errno`.
[[noreturn]] void reject_unreadable(const std::filesystem::path& path);

/// What shows that a file has been written to.
struct FileStamp {
  std::uint64_t inode = 0;
  Index size = 0;
  Index modified_ns = 0;

  /// Zeros, if it cannot be had.
  static FileStamp of(const std::filesystem::path& path);
  bool operator==(const FileStamp&) const = default;
};

/// A regular file to read parts of. Unlike a mapping, it takes no memory, and a failing disk gives
/// an error and no signal. Each fault is an InputError that names the file.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return file_.get(); }
  Index size() const { return size_; }

  void read(Range bytes, void* to) const;
  std::string read(Range bytes) const;

 private:
  std::filesystem::path path_;
  FileDescriptor file_;
  Index size_ = 0;
};

}  // namespace lockstep
