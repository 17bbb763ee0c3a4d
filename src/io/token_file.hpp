#pragma once

#include <cstdint>
#include <span>

#include "io/mapped_file.hpp"
#include "io/token_layout.hpp"

namespace lockstep {

/// A file of tokens, or of text with a token for each byte.
class TokenFile {
 public:
  TokenFile(const std::filesystem::path& path, RawFormat raw)
      : file_(path), layout_(token_layout_of(file_.bytes(), path, raw)) {
    file_.expect_scattered_reads();
  }

  const std::filesystem::path& path() const { return file_.path(); }
  const TokenLayout& layout() const { return layout_; }
  Index size() const { return layout_.count; }

  /// Throws InputError for an id that is not below `vocabulary`.
  void read(Index first, std::span<std::int32_t> tokens, Index vocabulary) const;
  /// Whether the token that follows this one counts in the loss.
  bool keeps_target_of(Index input) const;

 private:
  MappedFile file_;
  TokenLayout layout_;
};

}  // namespace lockstep
