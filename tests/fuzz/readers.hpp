#pragma once

#include <array>
#include <string_view>

namespace lockstep::test {

/// Gives some bytes to a reader, and uses all that it accepts. A refusal that names the file is
/// sound; anything else that goes wrong escapes.
struct FuzzTarget {
  std::string_view name;
  void (*run)(std::string_view bytes);
};

extern const std::array<FuzzTarget, 7> kFuzzTargets;

}  // namespace lockstep::test
