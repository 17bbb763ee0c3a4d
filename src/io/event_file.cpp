// It takes a dozen of protobuf's fields and one checksum, which is less code than the rules to
// build with their libraries would be.

#include "io/event_file.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/mapped_file.hpp"

namespace lockstep {
namespace {

constexpr std::string_view kEventFilePrefix = "events.out.tfevents.";

template <class Number>
std::string raw(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// With its CRC32C behind it, masked as TensorFlow's records have it.
std::string with_checksum(const std::string& bytes) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit)
        table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0x82f63b78;
    }
    return table;
  }();
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = crc >> 8 ^ kTable[(crc ^ byte) & 0xff];
  return bytes + raw((~crc >> 15 | ~crc << 17) + 0xa282ead8);
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string whole_field(unsigned number, std::uint64_t value) {
  return varint(number << 3) + varint(value);
}
std::string float_field(unsigned number, float value) {
  return varint(number << 3 | 5) + raw(value);
}
std::string double_field(unsigned number, double value) {
  return varint(number << 3 | 1) + raw(value);
}
std::string bytes_field(unsigned number, std::string_view bytes) {
  return (varint(number << 3 | 2) + varint(bytes.size())).append(bytes);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// A record starts with its length and that one's checksum, and an event with its time.
constexpr std::size_t kOpening = 12;
constexpr std::size_t kStepAt = 10;

/// Ours state the first event's step of 0, which protobuf's own writers leave out.
bool is_ours(const std::filesystem::path& path) {
  if (!path.filename().string().starts_with(kEventFilePrefix) || path.extension() != ".0")
    return false;
  const MappedFile file(path);
  const std::size_t step_field = kOpening + kStepAt - 1;
  return file.bytes().size() > step_field &&
         file.bytes().substr(step_field).starts_with(whole_field(2, 0));
}

std::vector<std::filesystem::path> event_files_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> files;
  if (!is_there(folder)) return files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_ours(entry.path())) files.push_back(entry.path());
  }
  return files;
}

/// TensorBoard reads files in the order of their names.
std::filesystem::path next_name_in(const std::filesystem::path& folder) {
  make_folder(folder);
  auto seconds = static_cast<Index>(seconds_since_1970());
  for (const std::filesystem::path& file : event_files_in(folder)) {
    const std::string name = file.filename().string();
    seconds = std::max<Index>(
        seconds, std::strtoll(&name[kEventFilePrefix.size()], nullptr, 10) % (Index{1} << 40) + 1);
  }
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  return folder / fmt::format("{}{}.{}.{}.0", kEventFilePrefix, seconds, host.data(), getpid());
}

/// Of the whole records before that step. In each of ours, the step follows the time.
Index length_before(std::string_view bytes, Index step) {
  constexpr std::size_t kFrame = kOpening + 4;
  std::size_t kept = 0;
  while (bytes.size() - kept >= kFrame) {
    std::uint64_t length = 0;
    std::memcpy(&length, &bytes[kept], sizeof length);
    if (length <= kStepAt || length > bytes.size() - kept - kFrame) break;
    std::uint64_t own = 0;
    for (unsigned shift = 0;
         const unsigned char byte : bytes.substr(kept + kOpening + kStepAt, 9)) {
      own |= std::uint64_t{byte & 0x7fU} << std::exchange(shift, shift + 7);
      if (byte < 0x80) break;
    }
    if (std::cmp_greater_equal(own, step)) break;
    kept += kFrame + length;
  }
  return static_cast<Index>(kept);
}

}  // namespace

EventFile::EventFile(const std::filesystem::path& folder) : file_(next_name_in(folder)) {
  write_event(0, bytes_field(3, "brain.Event:2"));
}

void EventFile::drop_from(const std::filesystem::path& folder, Index step) {
  for (const std::filesystem::path& path : event_files_in(folder)) {
    const Index kept = length_before(MappedFile(path).bytes(), step);
    kept > 0 ? NewFile(path, kept).sync() : remove_path(path);
  }
}

void EventFile::write_event(Index step, std::string_view content) {
  const std::string event =
      (double_field(1, seconds_since_1970()) + whole_field(2, step)).append(content);
  file_.write(with_checksum(raw(std::uint64_t{event.size()})) + with_checksum(event));
}

void EventFile::write(Index step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += bytes_field(1, bytes_field(1, tag) + float_field(2, static_cast<float>(value)));
  write_event(step, bytes_field(5, summary));
}

void EventFile::write_text(Index step, std::string_view tag, std::string_view markdown) {
  constexpr int kStringType = 7;
  const std::string tensor = whole_field(1, kStringType) + bytes_field(8, markdown);
  const std::string metadata = bytes_field(1, bytes_field(1, "text"));
  const std::string value = bytes_field(1, tag) + bytes_field(8, tensor) + bytes_field(9, metadata);
  write_event(step, bytes_field(5, bytes_field(1, value)));
}

}  // namespace lockstep
