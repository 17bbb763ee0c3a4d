#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "io/document_index.hpp"
#include "io/input_file.hpp"
#include "io/mapped_file.hpp"
#include "io/token_layout.hpp"

namespace lockstep {

/// A file of tokens, or of text with a token for each byte.
class TokenFile {
 public:
  /// What one rank has found, and another can go by.
  struct Summary {
    TokenLayout layout;
    /// Of its size and its two ends.
    std::string hash;
  };

  TokenFile(const std::filesystem::path& path, RawFormat raw);
  /// It is opened when it is first read, and must then fit the summary.
  TokenFile(std::filesystem::path path, Summary summary)
      : path_(std::move(path)),
        layout_(std::move(summary.layout)),
        hash_(std::move(summary.hash)) {}

  Summary summary() const;
  const std::filesystem::path& path() const { return path_; }
  const TokenLayout& layout() const { return layout_; }
  Index size() const { return layout_.count; }

  /// Throws InputError for an id that is not below `vocabulary`.
  void read(Index first, std::span<std::int32_t> tokens, Index vocabulary) const;
  /// Whether the token that follows this one counts in the loss.
  bool keeps_target_of(Index input) const;
  bool keeps_any_target_of(Range inputs) const;
  void prefetch(Range tokens) const;
  /// As DocumentIndex::for_each_start(); nothing, if it has no index.
  void for_each_document_start(Range tokens, const std::function<void(Index)>& visit) const;

  /// Says so if it has been written to since it was opened. One that was removed, or renamed over,
  /// is still what it was to those who have it open. One that came from a summary is looked at only
  /// if it has been read since the last call, so that many ranks do not ask after many files.
  std::string find_change() const;
  /// For a handler of SIGBUS: the path of the file that this thread was reading there, or null.
  static const char* path_mapped_at(const void* address);

 private:
  const MappedFile& file() const;
  const char* bytes_to_read() const;

  std::filesystem::path path_;
  mutable FileStamp stamp_;
  mutable std::optional<MappedFile> file_;
  mutable std::optional<DocumentIndex> index_;
  mutable bool was_read_ = false;
  TokenLayout layout_;
  std::string hash_;
};

}  // namespace lockstep
