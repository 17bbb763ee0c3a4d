#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

/// What a file without a header holds.
enum class RawFormat : std::uint8_t { automatic, text, uint16, uint32, int64 };

/// What lockstep-tokenize says in a shard's header. docs/data.md has the format.
struct ShardInfo {
  enum class Content : std::uint8_t { text, answers, conversations };

  Content content = Content::text;
  std::uint64_t tokenizer_hash = 0;
  std::string tokenizer_name{};
  /// Ties it to its index. It is 0 if the header says none of this.
  std::uint32_t id = 0;
  /// That of the shard whose last document goes on in this one, or 0.
  std::uint32_t continues = 0;
  /// How many documents start in it, and where the last does.
  Index documents = 0;
  Index last_start = 0;
};

/// Where a file keeps its tokens, which are little-endian.
struct TokenLayout {
  enum class Kind : std::uint8_t { text, assumed_uint16, tokens };
  /// What says where its documents start.
  enum class Bounds : std::uint8_t { nothing, one_document, own_index, megatron_index };

  Kind kind = Kind::tokens;
  Index offset = 0;
  Index count = 0;
  /// Bytes per token.
  Index width = 1;
  bool is_signed = false;
  /// A bit per token follows them, lowest first. A 0 drops the target of that input.
  bool is_masked = false;
  /// Of the tokenizer, if the header says.
  Index vocabulary = 0;
  Bounds bounds = Bounds::nothing;
  ShardInfo shard{};
};

/// By the file's content, or by Megatron's index beside it. All that it describes lies within
/// `bytes`. Throws InputError.
TokenLayout token_layout_of(std::string_view bytes, const std::filesystem::path& path,
                            RawFormat raw);

}  // namespace lockstep
