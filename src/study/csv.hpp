#pragma once

#include <string>
#include <vector>

#include "io/json.hpp"

namespace lockstep {

/// Those fields of each row, under their names. In a spreadsheet, text stays text.
std::string csv_of(const std::vector<std::string>& columns, const std::vector<Json>& rows);

}  // namespace lockstep
