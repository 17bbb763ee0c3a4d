#include "cli/option_file.hpp"

#include <toml++/toml.h>

#include "core/error.hpp"
#include "io/foreign_format.hpp"
#include "io/mapped_file.hpp"

namespace lockstep {
namespace {

std::string text_of(const toml::node& node, const std::string& path) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* whole = node.as_integer()) return fmt::format("{}", whole->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* flag = node.as_boolean()) return fmt::format("{}", flag->get());
  reject("{}, line {}: expected a string, a number, true or false", path, node.source().begin.line);
}

OptionEntry entry_of(std::string_view key, const toml::node& node, const std::string& path) {
  require(!node.is_table(), "{}: the table [{}] is not for this command", path, key);
  const toml::array* list = node.as_array();
  if (list == nullptr) return {std::string(key), {text_of(node, path)}, false};
  OptionEntry entry{std::string(key), {}, true};
  for (const toml::node& item : *list) entry.values.push_back(text_of(item, path));
  return entry;
}

/// The parser recurses for each part of a dotted key, with no limit of its own.
void require_shallow_keys(std::string_view text, const std::string& path) {
  constexpr int kMostKeyParts = 16;
  int parts = 1;
  char closing = 0;  // Of the string or comment that the scan is in.
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\n' || (closing == 0 && (letter == ',' || letter == '='))) parts = 1;
    if (letter == '\n' || letter == closing) {
      closing = 0;
    } else if (closing == '"' && letter == '\\') {
      ++i;
    } else if (closing == 0 && (letter == '"' || letter == '\'' || letter == '#')) {
      closing = letter == '#' ? '\n' : letter;
    } else if (closing == 0 && letter == '.') {
      require(++parts <= kMostKeyParts, "{} has a key of more than the limit of {} dotted parts",
              path, kMostKeyParts);
    }
  }
}

toml::table parse(const std::string& path) {
  try {
    const MappedFile file(path);
    refuse_wide_text(file.bytes(), path);
    refuse_foreign_format(file.bytes(), path);
    require_shallow_keys(file.bytes(), path);
    return toml::parse(file.bytes());
  } catch (const toml::parse_error& error) {
    reject("{}, line {}: {}", path, error.source().begin.line, error.description());
  }
}

}  // namespace

std::vector<OptionEntry> read_option_file(const std::string& path, const std::string& table) {
  const toml::table top = parse(path);
  const toml::table* own = top[table].as_table();
  std::vector<OptionEntry> entries;
  for (const auto& [key, node] : top) {
    if (&node != own) entries.push_back(entry_of(key, node, path));
  }
  if (own != nullptr) {
    for (const auto& [key, node] : *own) entries.push_back(entry_of(key, node, path));
  }
  return entries;
}

}  // namespace lockstep
