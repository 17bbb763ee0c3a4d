#pragma once

#include <cstring>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

/// The word that starts at that byte, or zero past the end.
template <class Word>
Word word_from(std::string_view bytes, Index offset) {
  Word word = 0;
  if (offset + bytes_of<Word>(1) <= std::ssize(bytes))
    std::memcpy(&word, &bytes[offset], sizeof word);
  return word;
}

/// The same, counted in words.
template <class Word>
Word word_at(std::string_view bytes, Index index) {
  return word_from<Word>(bytes, bytes_of<Word>(index));
}

}  // namespace lockstep
