#include "io/token_layout.hpp"

#include <algorithm>
#include <cstdio>
#include <sstream>
#include <string>

#include "core/error.hpp"
#include "io/document_index.hpp"
#include "io/foreign_format.hpp"
#include "io/input_file.hpp"
#include "io/little_endian.hpp"

namespace lockstep {
namespace {

constexpr Index kIntegerHeaderBytes = 1024;
constexpr std::uint32_t kGpt2Magic = 20240520;
constexpr std::uint32_t kLlamaMagic = 20240801;

TokenLayout fitted(const TokenLayout& layout, std::string_view bytes, const std::string& file) {
  const Index size = std::ssize(bytes);
  require(size >= layout.offset, "{} is cut short in its header", file);
  const Index tokens_end = layout.offset + std::min(layout.count, size) * layout.width;
  const Index mask_bytes = layout.is_masked ? ceil_div(layout.count, 8) : 0;
  require(layout.count <= size && size >= tokens_end + mask_bytes,
          "{} is cut short: its {} bytes cannot hold the {} tokens{} that its header counts", file,
          size, layout.count, layout.is_masked ? " and their mask" : "");
  require(size <= tokens_end + round_up(mask_bytes, 8),
          "{}: {} bytes follow the {} tokens that its header counts", file,
          size - tokens_end - mask_bytes, layout.count);
  return layout;
}

TokenLayout llm_c_layout(std::string_view bytes, const std::string& file) {
  const auto field = [&](int index) { return word_at<std::uint32_t>(bytes, index); };
  const bool is_wide = field(0) == kLlamaMagic;
  const std::uint32_t version = is_wide ? 7 : 1;
  require(field(1) == version, "{} is an llm.c token file of version {}, and only {} is known",
          file, field(1), version);
  return {.offset = kIntegerHeaderBytes, .count = field(2), .width = is_wide ? 4 : 2};
}

TokenLayout llmq_layout(std::string_view bytes, const std::string& file) {
  const auto field = [&](int index) { return word_at<std::uint32_t>(bytes, index); };
  require(field(2) == 1 || field(2) == 2,
          "{} is an llmq token file of version {}, and only 1 and 2 are known", file, field(2));
  require(field(3) == 2 || field(3) == 4, "{} claims {} bytes per token, and not 2 or 4", file,
          field(3));
  return {.offset = kIntegerHeaderBytes,
          .count = field(4),
          .width = field(3),
          .is_signed = field(3) == 4,
          .is_masked = field(6) == 1,
          .vocabulary = field(2) == 2 ? field(5) : 0};
}

/// Both formats leave most of their header unused.
TokenLayout with_shard_info(TokenLayout layout, std::string_view bytes, const std::string& file) {
  constexpr Index kOwnPartAt = 512;
  const std::string_view own = bytes.substr(kOwnPartAt, kIntegerHeaderBytes - kOwnPartAt);
  if (!own.starts_with("LOCKSTEP")) return layout;
  const auto field = [&](int index) { return word_at<std::uint32_t>(own, index); };
  require(field(2) == 1, "{} is a shard of version {}, from a later release of Lockstep", file,
          field(2));
  std::string name(own.substr(40, 256));
  std::erase_if(name, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; });
  layout.bounds = TokenLayout::Bounds::own_index;
  layout.shard = {.content = static_cast<ShardInfo::Content>(field(3)),
                  .tokenizer_hash = word_at<std::uint64_t>(own, 2),
                  .tokenizer_name = name,
                  .id = field(6),
                  .continues = field(7),
                  .documents = field(8),
                  .last_start = field(9)};
  require(field(3) <= 2 && field(6) != 0 && field(8) <= layout.count && field(9) < layout.count,
          "{} has a damaged header", file);
  return layout;
}

/// In a Python dict, what follows `key` from the next `open` up to its `close`.
std::string_view enclosed_after(std::string_view dict, std::string_view key, char open,
                                char close) {
  const std::size_t begin = dict.find(open, dict.find(':', dict.find(key)));
  if (begin == std::string_view::npos) return {};
  return dict.substr(begin + 1, dict.find(close, begin + 1) - begin - 1);
}

TokenLayout numpy_layout(std::string_view bytes, const std::string& file) {
  const int version = word_at<std::uint8_t>(bytes, 6);
  require(version >= 1 && version <= 3,
          "{} is a NumPy file of version {}, and only 1 to 3 are known", file, version);
  const Index start = version == 1 ? 10 : 12;
  const Index length =
      version == 1 ? word_at<std::uint16_t>(bytes, 4) : word_at<std::uint32_t>(bytes, 2);
  require(start + length <= std::ssize(bytes), "{} is cut short in its header", file);
  const std::string_view dict = bytes.substr(start, std::min<Index>(length, 1 << 16));

  const std::string_view type = enclosed_after(dict, "'descr'", '\'', '\'');
  require(type != "|O", "{} is a NumPy array of pickled objects; save one array of all the tokens",
          file);
  require(
      type == "|u1" || type == "|i1" ||
          (type.size() == 3 && (type.starts_with("<u") || type.starts_with("<i")) &&
           std::string_view("248").find(type[2]) != std::string_view::npos),
      "{} is a NumPy array of type '{}'; save it as little-endian whole numbers, such as uint16",
      file, type.substr(0, 40));
  TokenLayout layout{.offset = start + length, .width = type[2] - '0', .is_signed = type[1] == 'i'};

  const std::string shape(enclosed_after(dict, "'shape'", '(', ')').substr(0, 100));
  std::istringstream extents(shape);
  Index columns = 1;
  char comma = 0;
  const bool is_read =
      extents >> layout.count >> comma && (extents.peek() == EOF || extents >> columns);
  require(is_read && comma == ',' && extents.peek() == EOF && layout.count >= 0 && columns >= 0,
          "{} is a NumPy array of shape ({}); give it one dimension or two", file, shape);
  require(columns == 1 || layout.count == 1 || dict.find("True") == std::string_view::npos,
          "{} is a NumPy array in Fortran's order; save numpy.ascontiguousarray() of it", file);
  require(!__builtin_mul_overflow(layout.count, columns, &layout.count),
          "{} is cut short: it cannot hold the shape ({})", file, shape);
  return layout;
}

/// Read as uint16, wider ids would turn into tokens with zeros between them, and train in silence.
bool has_wider_ids(std::string_view start) {
  constexpr Index kEnough = 32;
  constexpr std::uint32_t kLargestId = 1 << 19;
  const Index words = std::ssize(start) / bytes_of<std::uint32_t>(1);
  Index nonzero = 0;
  for (Index index = 0; index < words; ++index) {
    const auto id = word_at<std::uint32_t>(start, index);
    if (id >= kLargestId) return false;
    if (id % 65536 >= kLargestId / 65536) ++nonzero;
  }
  return words >= kEnough && nonzero >= words / 4;
}

TokenLayout raw_layout(std::string_view bytes, const std::filesystem::path& path, RawFormat raw) {
  constexpr std::size_t kSniffed = 1 << 16;
  const std::string_view start = bytes.substr(0, kSniffed);
  const std::string file = path.string();
  TokenLayout layout;
  if (raw == RawFormat::automatic || raw == RawFormat::text) refuse_wide_text(start, path);
  if (raw == RawFormat::automatic) {
    const bool is_binary =
        start.find('\0') != std::string_view::npos || extension_of(path) == ".bin";
    raw = is_binary ? RawFormat::uint16 : RawFormat::text;
    layout.kind = TokenLayout::Kind::assumed_uint16;
    require(!is_binary || word_at<std::uint32_t>(start, 1) != 0 ||
                word_at<std::uint16_t>(start, 4) != 0x227b,
            "{} is a safetensors file, and not text or tokens", file);
    require(!is_binary || !has_wider_ids(start),
            "{} has no header, and its ids seem to be wider than uint16; say which they are with "
            "--data-format",
            file);
  }
  if (raw == RawFormat::text)
    return {.kind = TokenLayout::Kind::text,
            .count = std::ssize(bytes),
            .bounds = TokenLayout::Bounds::one_document};
  layout.is_signed = raw == RawFormat::int64;
  layout.width = layout.is_signed ? 8 : 4;
  if (raw == RawFormat::uint16) layout.width = 2;
  layout.count = std::ssize(bytes) / layout.width;
  require(
      layout.count * layout.width == std::ssize(bytes),
      "{} is binary data with no header, and its {} bytes are no whole number of {}-byte tokens",
      file, bytes.size(), layout.width);
  return layout;
}

}  // namespace

TokenLayout token_layout_of(std::string_view bytes, const std::filesystem::path& path,
                            RawFormat raw) {
  const std::string file = path.string();
  const auto magic = word_at<std::uint32_t>(bytes, 0);
  if (magic == kGpt2Magic || magic == kLlamaMagic)
    return with_shard_info(fitted(llm_c_layout(bytes, file), bytes, file), bytes, file);
  if (bytes.starts_with("BIN.TOK\n"))
    return with_shard_info(fitted(llmq_layout(bytes, file), bytes, file), bytes, file);
  if (bytes.starts_with("\x93NUMPY")) return fitted(numpy_layout(bytes, file), bytes, file);
  if (has_megatron_index(path)) return megatron_layout(path, std::ssize(bytes));
  refuse_foreign_format(bytes, path);
  return raw_layout(bytes, path, raw);
}

}  // namespace lockstep
