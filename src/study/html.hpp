#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/json.hpp"
#include "study/chart.hpp"

// The parts of a report's page.

namespace lockstep {

/// The cells are HTML, and the first row is the heading.
std::string table_of(const std::vector<std::vector<std::string>>& rows);
/// The note is HTML.
std::string figure(std::string_view title, std::string_view note, const std::string& body);
/// Nothing, for a chart with no point.
std::string figure(std::string_view title, std::string_view note, const Chart& chart);

/// A setting's value, as text.
std::string as_text(const Json& value);
std::string swatch(Index number);
// Both give nothing for a number that is unknown.
std::string shown(double value, int decimals, std::string_view unit = "");
std::string shown_bytes(double bytes);

}  // namespace lockstep
