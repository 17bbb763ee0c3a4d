#include "io/token_file.hpp"

#include <cstring>
#include <string>
#include <type_traits>

#include "core/error.hpp"

namespace lockstep {
namespace {

template <class Word>
void read_as(const TokenFile& file, const char* data, Index first, std::span<std::int32_t> tokens,
             Index vocabulary) {
  for (Index i = 0; i < std::ssize(tokens); ++i) {
    Word id = 0;
    std::memcpy(&id, data + bytes_of<Word>(first + i), sizeof id);
    tokens[i] = static_cast<std::int32_t>(id);
    if (id < static_cast<std::uint64_t>(vocabulary)) continue;
    const TokenLayout& layout = file.layout();
    const bool is_text = layout.kind == TokenLayout::Kind::text;
    reject("{}: {} {} at {} {} is outside the model's vocabulary of {}{}", file.path().string(),
           is_text ? "byte" : "id",
           layout.is_signed ? std::to_string(static_cast<std::make_signed_t<Word>>(id))
                            : std::to_string(id),
           is_text ? "offset" : "position", first + i, vocabulary,
           layout.kind == TokenLayout::Kind::assumed_uint16
               ? "; the file has no header, and was read as uint16 (see --data-format)"
               : "");
  }
}

}  // namespace

void TokenFile::read(Index first, std::span<std::int32_t> tokens, Index vocabulary) const {
  const char* data = file_.bytes().data() + layout_.offset;
  switch (layout_.width) {
    case 1: return read_as<std::uint8_t>(*this, data, first, tokens, vocabulary);
    case 2: return read_as<std::uint16_t>(*this, data, first, tokens, vocabulary);
    case 4: return read_as<std::uint32_t>(*this, data, first, tokens, vocabulary);
    default: return read_as<std::uint64_t>(*this, data, first, tokens, vocabulary);
  }
}

bool TokenFile::keeps_target_of(Index input) const {
  if (!layout_.is_masked) return true;
  const unsigned char bits =
      file_.bytes()[layout_.offset + layout_.count * layout_.width + input / 8];
  return (bits >> input % 8 & 1) != 0;
}

}  // namespace lockstep
