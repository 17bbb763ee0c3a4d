#include "study/csv.hpp"

#include <fmt/ranges.h>

namespace lockstep {
namespace {

std::string csv_cell(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : value.dump();
  const auto& text = value.get_ref<const std::string&>();
  // A spreadsheet would take text that starts with one of these for a formula.
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace

std::string csv_of(const std::vector<std::string>& columns, const std::vector<Json>& rows) {
  std::string text = fmt::format("{}\n", fmt::join(columns, ","));
  for (const Json& row : rows) {
    for (const std::string& column : columns) text += csv_cell(row.value(column, Json())) + ',';
    text.back() = '\n';
  }
  return text;
}

}  // namespace lockstep
