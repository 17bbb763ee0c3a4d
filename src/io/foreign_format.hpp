#pragma once

#include <filesystem>
#include <string_view>

#include "lockstep/error.hpp"

namespace lockstep {

/// The file is of a kind that lockstep-tokenize reads.
class NeedsTokenizing : public InputError {
 public:
  using InputError::InputError;
};

// Both throw an InputError that says what the file is, and what to do with it.

/// For archives, tables, pickles and the like, by signatures that tokens do not make by chance.
void refuse_foreign_format(std::string_view bytes, const std::filesystem::path& path);

/// For text with the byte-order mark of UTF-16 or UTF-32.
void refuse_wide_text(std::string_view bytes, const std::filesystem::path& path);

}  // namespace lockstep
