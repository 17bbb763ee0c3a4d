#include "io/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "core/error.hpp"
#include "io/foreign_format.hpp"
#include "io/json.hpp"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

using HeaderLength = std::uint64_t;
constexpr Index kLengthBytes = sizeof(HeaderLength);

const char* stored_name_of(DType dtype) {
  switch (dtype) {
    case DType::fp32: return "F32";
    case DType::bf16: return "BF16";
    case DType::fp16: return "F16";
    case DType::fp64:
    case DType::int32: break;
  }
  reject_dtype(dtype);
}

float from_bf16(std::uint32_t bits) { return std::bit_cast<float>(bits << 16); }

float from_fp16(std::uint32_t bits) {
  const std::uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(moved | 0x7f800000);
  return std::bit_cast<float>(moved) * 0x1p112F;  // Moves the exponent's bias.
}

std::string_view header_of(const MappedFile& file) {
  const std::string name = file.path().string();
  // A header's length could pass for a short signature.
  if (file.size() <= kLengthBytes || file.bytes()[kLengthBytes] != '{')
    refuse_foreign_format(file.bytes(), name);
  require(file.size() >= kLengthBytes, "{} is too short to be a safetensors file", name);
  HeaderLength length = 0;
  std::memcpy(&length, file.bytes().data(), kLengthBytes);
  require(length <= HeaderLength{kLongestHeader},
          "{} is not a safetensors file: it claims a header of {} bytes, and the limit is {}", name,
          length, kLongestHeader);
  require(static_cast<Index>(length) <= file.size() - kLengthBytes, "{} is cut short in its header",
          name);
  return file.bytes().substr(kLengthBytes, length);
}

/// As far as its type is known.
bool has_right_length(const SafetensorsReader::Entry& entry) {
  const std::optional<DType> dtype = dtype_named(entry.dtype);
  try {
    return !dtype || element_count(entry.shape) * size_of(*dtype) == entry.bytes.size();
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path) : file_(path) {
  const std::string_view text = header_of(file_);
  const Index data_start = kLengthBytes + std::ssize(text);
  const Json header =
      parse_json_object(text, path, {kLongestHeader, 16 * kMostTensors, kMostTensors, "tensors"});

  std::vector<std::pair<Index, Index>> spans;
  for (const auto& [name, fields] : header.items()) {
    if (name == "__metadata__") continue;
    const bool well_formed = fields.is_object() && fields.value("dtype", Json()).is_string() &&
                             is_list_of_counts(fields.value("shape", Json())) &&
                             is_list_of_counts(fields.value("data_offsets", Json())) &&
                             fields["data_offsets"].size() == 2;
    require(well_formed, "{}: {} needs a dtype, a shape and two data offsets", path.string(), name);
    const auto [begin, end] = fields["data_offsets"].get<std::pair<Index, Index>>();
    require(begin <= end && end <= file_.size() - data_start,
            "{} is cut short, or its header is wrong: {} lies outside it", path.string(), name);
    const Entry& entry = entries_[name] = {fields["dtype"].get<std::string>(),
                                           fields["shape"].get<Shape>(),
                                           {data_start + begin, data_start + end}};
    require(has_right_length(entry), "{}: {} is {} of shape {:.100}, but has {} bytes",
            path.string(), name, entry.dtype, format_shape(entry.shape), entry.bytes.size());
    spans.emplace_back(begin, end);
  }

  std::ranges::sort(spans);
  Index covered = 0;
  for (const auto& [begin, end] : spans) {
    require(begin == covered, "{}: tensors overlap or leave a gap at offset {}", path.string(),
            begin);
    covered = end;
  }
  require(data_start + covered == file_.size(), "{}: {} bytes follow the last tensor",
          path.string(), file_.size() - data_start - covered);
}

std::vector<float> SafetensorsReader::read(const std::string& name, Index most) const {
  const auto found = entries_.find(name);
  const bool is_readable = found != entries_.end() && dtype_named(found->second.dtype);
  std::vector<float> values(is_readable ? std::min(element_count(found->second.shape), most) : 0);
  read(name, 0, values);
  return values;
}

void SafetensorsReader::read(const std::string& name, Index first, std::span<float> values) const {
  const auto found = entries_.find(name);
  require(found != entries_.end(), "{} has no tensor {}", path().string(), name);
  const Entry& entry = found->second;
  require(dtype_named(entry.dtype).has_value(),
          "{}: {} is {}, and only F32, BF16 and F16 can be read", path().string(), name,
          entry.dtype);
  const Index width = entry.dtype == "F32" ? 4 : 2;
  const Index count = std::ssize(values);

  // The data need not be aligned, hence memcpy.
  const Index begin = entry.bytes.begin + first * width;
  const char* data = file_.bytes().data() + begin;
  if (width == 4 && count > 0) std::memcpy(values.data(), data, count * width);
  const auto widen = entry.dtype == "BF16" ? from_bf16 : from_fp16;
  for (Index i = 0; width == 2 && i < count; ++i) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, data + i * width, width);
    values[i] = widen(bits);
  }
  // Or else each rank would seem to hold the whole file, beside its own copy of the weights.
  file_.release({begin, begin + count * width});
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    if (name == stored_name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

std::string safetensors_header(const std::vector<TensorHeading>& tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  Index offset = 0;
  for (const auto& [name, dtype, shape] : tensors) {
    const Index end = offset + element_count(shape) * size_of(dtype);
    header[name] = {
        {"dtype", stored_name_of(dtype)}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');  // So that the data is aligned.
  const HeaderLength length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace lockstep
