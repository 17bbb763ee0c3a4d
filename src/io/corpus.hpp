#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "io/mapped_file.hpp"

namespace lockstep {

/// Text files end to end, as one run of tokens: one per byte.
class Corpus {
 public:
  /// Each path is a file, a folder or a glob. The last two give their files sorted by name, less
  /// hidden ones. Refuses binary files, and bytes that are not below `vocabulary`.
  Corpus(const std::vector<std::string>& paths, Index vocabulary);

  Index size() const { return ends_.empty() ? 0 : ends_.back(); }
  /// The paths as given, for messages.
  const std::string& name() const { return name_; }

  /// Of its length and of samples from all over it: quick, and enough to tell two corpora apart.
  std::string fingerprint() const;

  void read(Index first, std::span<std::int32_t> tokens) const;

 private:
  std::string name_;
  std::vector<MappedFile> files_;
  std::vector<Index> ends_;
};

}  // namespace lockstep
