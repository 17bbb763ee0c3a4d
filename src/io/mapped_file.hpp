#pragma once

#include <filesystem>
#include <string_view>

#include "core/device.hpp"

namespace lockstep {

/// A regular file, mapped for reading. Opening it takes no longer however large it is.
class MappedFile {
 public:
  /// Throws InputError that names the file.
  explicit MappedFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  Index size() const { return mapping_.bytes(); }
  std::string_view bytes() const { return {mapping_.as<char>(), static_cast<std::size_t>(size())}; }

  /// Keeps the kernel from reading far ahead of each place that is touched.
  void expect_scattered_reads() const;
  /// For such a file: starts to read these, and does not wait.
  void prefetch(Range bytes) const;
  /// Takes these out of the resident set. They can still be read.
  void release(Range bytes) const;

 private:
  std::filesystem::path path_;
  Buffer mapping_;
};

}  // namespace lockstep
