#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "io/token_file.hpp"

namespace lockstep {

/// Files end to end, as one run of tokens. They are all text, or all tokens.
class Corpus {
 public:
  /// Takes files, folders and globs. So that it is quick at any size, token ids are range-checked
  /// lazily: only those at the ends of large files at first. Nothing that a run has written to
  /// `out` is data. Throws InputError.
  Corpus(const std::vector<std::string>& paths, Index vocabulary,
         RawFormat raw = RawFormat::automatic, std::string_view survey = {},
         const std::filesystem::path& out = {});

  /// With this, another rank opens only the files that it comes to read. It is of no use, and is
  /// ignored, for a few files or for other paths.
  std::string survey() const;

  Index size() const { return ends_.empty() ? 0 : ends_.back(); }
  /// The paths as given, for messages.
  const std::string& name() const { return name_; }
  /// Less the empty ones.
  const std::vector<TokenFile>& files() const { return files_; }
  /// What lay beside those, and is no data. A corpus that follows a survey does not know.
  const std::vector<std::filesystem::path>& passed_over() const { return passed_over_; }
  bool is_text() const {
    return !files_.empty() && files_.front().layout().kind == TokenLayout::Kind::text;
  }
  /// Of its length and of samples from all over it: quick, and enough to tell two corpora apart.
  /// Checkpoints hold it, so it must not change.
  std::string fingerprint() const;

  /// The file that holds a token, and the token's position there.
  std::pair<const TokenFile*, Index> locate(Index token) const;
  void read(Index first, std::span<std::int32_t> tokens) const;
  void prefetch(Range tokens) const;
  /// Sets to `ignored` those targets that a mask drops. The first is that of input `first`.
  void mask(Index first, std::span<std::int32_t> targets, std::int32_t ignored) const;
  bool keeps_any_target_of(Range inputs) const;
  /// Gives the start of the document that holds the first of `tokens`, and of those that follow
  /// among them. A file that has no index is one document.
  void find_document_starts(Range tokens, std::vector<Index>& starts) const;

 private:
  /// Calls visit(file, its part of `tokens`, how many came before) until that returns false.
  template <class Visit>
  bool for_each_part(Range tokens, const Visit& visit) const;
  void append(TokenFile file);
  void check_ends() const;
  bool follow(std::string_view survey);

  std::string name_;
  Index vocabulary_;
  std::vector<TokenFile> files_;
  std::vector<Index> ends_;
  /// By file: where the document of its first token starts, which may be in an earlier shard.
  std::vector<Index> first_document_starts_;
  std::vector<std::filesystem::path> passed_over_;
  /// From a survey.
  std::string fingerprint_;
};

}  // namespace lockstep
