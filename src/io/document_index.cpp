#include "io/document_index.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/little_endian.hpp"

namespace lockstep {
namespace {

constexpr Index kOwnIndexHeaderBytes = 16;
constexpr std::string_view kMegatronMagic{"MMIDIDX\0\0", 9};

std::filesystem::path beside(std::filesystem::path tokens, const char* extension) {
  return tokens.replace_extension(extension);
}

/// After its header come the sequences' lengths in int32, their offsets in bytes, and the first
/// sequence of each document, with the count of sequences last.
struct MegatronIndex {
  static constexpr Index kHeaderBytes = 34;

  std::string_view bytes;
  Index sequences = word_from<Index>(bytes, 18);
  Index document_entries = word_from<Index>(bytes, 26);

  Index length_of(Index sequence) const {
    return word_from<std::int32_t>(bytes, kHeaderBytes + 4 * sequence);
  }
  Index offset_of(Index sequence) const {
    return word_from<Index>(bytes, kHeaderBytes + 4 * sequences + 8 * sequence);
  }
  Index first_sequence_of(Index document) const {
    return word_from<Index>(bytes, kHeaderBytes + 12 * sequences + 8 * document);
  }

  void check(const std::filesystem::path& path) const {
    const Index size = std::ssize(bytes);
    require(size >= kHeaderBytes, "{} is cut short in its header", path.string());
    require(word_from<Index>(bytes, 9) == 1,
            "{} is a Megatron index of version {}, and only 1 is known", path.string(),
            word_from<Index>(bytes, 9));
    require(sequences >= 0 && sequences <= size && document_entries >= 0 &&
                document_entries <= size &&
                kHeaderBytes + 12 * sequences + 8 * document_entries <= size,
            "{} is cut short: it cannot hold the {} sequences that its header counts",
            path.string(), sequences);
  }
};

std::filesystem::path index_beside(const std::filesystem::path& tokens, const TokenLayout& layout) {
  if (layout.bounds == TokenLayout::Bounds::megatron_index)
    return beside(tokens, kMegatronIndexExtension);
  std::filesystem::path index = beside(tokens, kOwnIndexExtension);
  require(is_there(index),
          "{} is missing, which says where the documents of {} start; copy it "
          "too, or give --packing stream",
          index.string(), tokens.string());
  return index;
}

}  // namespace

bool has_megatron_index(const std::filesystem::path& tokens) {
  const std::filesystem::path index = beside(tokens, kMegatronIndexExtension);
  if (extension_of(tokens) != ".bin" || !is_there(index)) return false;
  const InputFile file(index);
  // Without it, tokens of another width could be read as uint16 in silence.
  require(file.read({0, std::min(file.size(), std::ssize(kMegatronMagic))}) == kMegatronMagic,
          "{} is no index of Megatron's; to read {} without it, remove it and give --data-format",
          index.string(), tokens.string());
  return true;
}

TokenLayout megatron_layout(const std::filesystem::path& tokens, Index bytes) {
  const MappedFile file(beside(tokens, kMegatronIndexExtension));
  const MegatronIndex index{file.bytes()};
  index.check(file.path());
  // By Megatron's code for the type. Types 6 and 7 are floating-point.
  constexpr std::array<Index, 9> kWidths{0, 1, 1, 2, 4, 8, 0, 0, 2};
  const unsigned type = word_from<std::uint8_t>(file.bytes(), 17);
  require(type < kWidths.size() && kWidths[type] > 0,
          "{} states the type {}, which is no kind of whole number", file.path().string(), type);
  const Index width = kWidths[type];
  const Index last = index.sequences - 1;
  require(
      bytes % width == 0 &&
          (last < 0 ? bytes == 0 : index.offset_of(last) == bytes - index.length_of(last) * width),
      "{} does not fit the {} bytes of {}; one of them is cut short or damaged",
      file.path().string(), bytes, tokens.string());
  return {.count = bytes / width,
          .width = width,
          .is_signed = type != 1 && type != 8,
          .bounds = TokenLayout::Bounds::megatron_index};
}

DocumentIndex::DocumentIndex(const std::filesystem::path& tokens, const TokenLayout& layout)
    : file_(index_beside(tokens, layout)), tokens_(layout.count), token_width_(layout.width) {
  const std::string_view bytes = file_.bytes();
  if (layout.bounds == TokenLayout::Bounds::megatron_index) {
    const MegatronIndex index{bytes};
    index.check(file_.path());
    sequences_ = index.sequences;
    documents_ = index.document_entries;
    return;
  }
  const ShardInfo& shard = layout.shard;
  documents_ = shard.documents;
  require(bytes.starts_with("LOCKDOCS") && word_at<std::uint32_t>(bytes, 2) == 1 &&
              word_at<std::uint32_t>(bytes, 3) == shard.id,
          "{} is damaged, or is the index of another shard than {}", file_.path().string(),
          tokens.string());
  require(file_.size() == kOwnIndexHeaderBytes + bytes_of<std::uint32_t>(documents_) &&
              (documents_ == 0 || start_of(documents_ - 1) == shard.last_start),
          "{} is cut short or damaged", file_.path().string());
}

Index DocumentIndex::start_of(Index document) const {
  Index start = -1;
  if (sequences_ < 0) {
    start = word_from<std::uint32_t>(file_.bytes(),
                                     kOwnIndexHeaderBytes + bytes_of<std::uint32_t>(document));
  } else {
    const MegatronIndex index{file_.bytes(), sequences_, documents_};
    const Index sequence = index.first_sequence_of(document);
    if (sequence == sequences_) start = tokens_;
    if (sequence >= 0 && sequence < sequences_ && index.offset_of(sequence) % token_width_ == 0)
      start = index.offset_of(sequence) / token_width_;
  }
  require(start >= 0 && start <= tokens_, "{} is damaged at document {}", file_.path().string(),
          document);
  return start;
}

void DocumentIndex::for_each_start(Range tokens, const std::function<void(Index)>& visit) const {
  Index first = 0;
  for (Index end = documents_; end - first > 1;) {
    const Index middle = first + (end - first) / 2;
    (start_of(middle) <= tokens.begin ? first : end) = middle;
  }
  // One on either side too, so that no entry out of order is missed.
  Index before = first > 0 ? start_of(first - 1) : 0;
  for (Index document = first; document < documents_; ++document) {
    const Index start = start_of(document);
    require(start >= before, "{} is damaged at document {}", file_.path().string(), document);
    if (before >= tokens.end) return;
    if (start < tokens.end) visit(start);
    before = start;
  }
}

}  // namespace lockstep
