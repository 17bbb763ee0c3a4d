#pragma once

#include <filesystem>
#include <functional>

#include "io/mapped_file.hpp"
#include "io/token_layout.hpp"

namespace lockstep {

// Beside a shard X.bin of lockstep-tokenize lies X.docs, and beside one of Megatron X.idx.

inline constexpr const char* kOwnIndexExtension = ".docs";
inline constexpr const char* kMegatronIndexExtension = ".idx";

bool has_megatron_index(const std::filesystem::path& tokens);
/// Of a file of so many bytes. Throws InputError.
TokenLayout megatron_layout(const std::filesystem::path& tokens, Index bytes);

/// Where a token file's documents start. Opening it takes no longer however large it is, so its
/// entries are checked as they are read. Each fault is an InputError that names the index.
class DocumentIndex {
 public:
  DocumentIndex(const std::filesystem::path& tokens, const TokenLayout& layout);

  /// In order: the last start at or before `tokens`, if any, and those within.
  void for_each_start(Range tokens, const std::function<void(Index)>& visit) const;

 private:
  Index start_of(Index document) const;

  MappedFile file_;
  Index tokens_;
  Index token_width_;
  Index documents_ = 0;
  /// Megatron's documents consist of sequences. It is -1 in our own index.
  Index sequences_ = -1;
};

}  // namespace lockstep
