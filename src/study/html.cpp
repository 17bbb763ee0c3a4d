#include "study/html.hpp"

#include <fmt/format.h>

#include <cmath>

#include "core/host.hpp"

namespace lockstep {

std::string as_text(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_number_float()) return fmt::format("{:g}", value.get<double>());
  return value.is_null() ? "" : value.dump();
}

std::string swatch(Index number) {
  return fmt::format(R"(<i style="background:{}"></i>)", colour_number(number));
}

std::string shown(double value, int decimals, std::string_view unit) {
  return std::isfinite(value) ? fmt::format("{:.{}f}{}", value, decimals, unit) : "";
}

std::string shown_bytes(double bytes) { return bytes > 0 ? format_bytes(bytes) : ""; }

std::string table_of(const std::vector<std::vector<std::string>>& rows) {
  std::string text = R"(<div class="scrolls"><table>)";
  for (const auto& row : rows) {
    text += "<tr>";
    for (const std::string& cell : row)
      text += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", cell);
    text += "</tr>\n";
  }
  return text + "</table></div>\n";
}

std::string figure(std::string_view title, std::string_view note, const std::string& body) {
  return fmt::format("<section><h3>{}</h3><p>{}</p>{}</section>\n", escaped(title), note, body);
}

std::string figure(std::string_view title, std::string_view note, const Chart& chart) {
  return chart.has_points() ? figure(title, note, chart.svg()) : "";
}

}  // namespace lockstep
