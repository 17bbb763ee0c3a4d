#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

/// What a file without a header holds.
enum class RawFormat : std::uint8_t { automatic, text, uint16, uint32, int64 };

/// Where a file keeps its tokens, which are little-endian.
struct TokenLayout {
  enum class Kind : std::uint8_t { text, assumed_uint16, tokens };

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
};

/// By the file's content. All that it describes lies within `bytes`. Throws InputError.
TokenLayout token_layout_of(std::string_view bytes, const std::filesystem::path& path,
                            RawFormat raw);

}  // namespace lockstep
