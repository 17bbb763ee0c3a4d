#pragma once

#include <string>

#include "core/index.hpp"

namespace lockstep {

/// A count of steps or tokens: 100000, 100_000, 1e5, 100k, 0.1M, 1.5B or 1T. Throws InputError that
/// names `option`, unless that is exactly a whole number.
Index parse_count(const std::string& option, const std::string& text);

}  // namespace lockstep
