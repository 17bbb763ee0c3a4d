#include "io/token_file.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string>
#include <type_traits>

#include "core/error.hpp"
#include "core/hasher.hpp"

namespace lockstep {
namespace {

struct Reading {
  std::string_view bytes;
  const char* path = nullptr;
};

constinit thread_local Reading last_reading;

template <class Word>
void read_as(const TokenFile& file, const char* data, Index first, std::span<std::int32_t> tokens,
             Index vocabulary) {
  // A negative id looks like a large one.
  const std::uint64_t largest =
      std::numeric_limits<Word>::max() >> (file.layout().is_signed ? 1 : 0);
  const std::uint64_t limit = std::min<std::uint64_t>(largest, vocabulary - 1) + 1;
  for (Index i = 0; i < std::ssize(tokens); ++i) {
    Word id = 0;
    std::memcpy(&id, data + bytes_of<Word>(first + i), sizeof id);
    tokens[i] = static_cast<std::int32_t>(id);
    if (id < limit) continue;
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

std::string hash_of_ends(std::string_view bytes) {
  constexpr std::size_t kEnd = 4096;
  const std::string_view tail = bytes.substr(bytes.size() - std::min(bytes.size(), kEnd));
  return hash_of(fmt::format("{} {}{}", bytes.size(), bytes.substr(0, kEnd), tail));
}

}  // namespace

TokenFile::TokenFile(const std::filesystem::path& path, RawFormat raw)
    : path_(path),
      stamp_(FileStamp::of(path)),
      file_(std::in_place, path),
      layout_(token_layout_of(file().bytes(), path, raw)) {
  file().expect_scattered_reads();
}

const MappedFile& TokenFile::file() const {
  if (file_) return *file_;
  stamp_ = FileStamp::of(path_);
  MappedFile opened(path_);
  require<MismatchError>(hash_of_ends(opened.bytes()) == hash_,
                         "the ranks disagree: {} is not the file that rank 0 has", path_.string());
  opened.expect_scattered_reads();
  return file_.emplace(std::move(opened));
}

const char* TokenFile::bytes_to_read() const {
  last_reading = {file().bytes(), path_.c_str()};
  was_read_ = true;
  return last_reading.bytes.data();
}

const char* TokenFile::path_mapped_at(const void* address) {
  const auto offset = reinterpret_cast<std::uintptr_t>(address) -
                      reinterpret_cast<std::uintptr_t>(last_reading.bytes.data());
  return offset < last_reading.bytes.size() ? last_reading.path : nullptr;
}

std::string TokenFile::find_change() const {
  if (!std::exchange(was_read_, false) && !hash_.empty()) return {};
  const FileStamp now = FileStamp::of(path_);
  if (now.inode != stamp_.inode || now == stamp_) return {};
  return fmt::format("{} has been {} during the run", path_.string(),
                     now.size < stamp_.size ? "truncated" : "written to");
}

TokenFile::Summary TokenFile::summary() const { return {layout_, hash_of_ends(file().bytes())}; }

void TokenFile::prefetch(Range tokens) const {
  file().prefetch(
      {layout_.offset + tokens.begin * layout_.width, layout_.offset + tokens.end * layout_.width});
  if (!layout_.is_masked) return;
  const Index mask = layout_.offset + layout_.count * layout_.width;
  file().prefetch({mask + tokens.begin / 8, mask + ceil_div(tokens.end, 8)});
}

void TokenFile::read(Index first, std::span<std::int32_t> tokens, Index vocabulary) const {
  const char* data = bytes_to_read() + layout_.offset;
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
      bytes_to_read()[layout_.offset + layout_.count * layout_.width + input / 8];
  return (bits >> input % 8 & 1) != 0;
}

bool TokenFile::keeps_any_target_of(Range inputs) const {
  for (; inputs.begin % 8 != 0 && !inputs.empty(); ++inputs.begin) {
    if (keeps_target_of(inputs.begin)) return true;
  }
  for (; inputs.end % 8 != 0 && !inputs.empty(); --inputs.end) {
    if (keeps_target_of(inputs.end - 1)) return true;
  }
  if (inputs.empty() || !layout_.is_masked) return !inputs.empty();
  const char* mask = bytes_to_read() + layout_.offset + layout_.count * layout_.width;
  return std::any_of(mask + inputs.begin / 8, mask + inputs.end / 8,
                     [](char bits) { return bits != 0; });
}

void TokenFile::for_each_document_start(Range tokens,
                                        const std::function<void(Index)>& visit) const {
  if (layout_.bounds < TokenLayout::Bounds::own_index) return;
  (index_ ? *index_ : index_.emplace(path_, layout_)).for_each_start(tokens, visit);
}

}  // namespace lockstep
