#pragma once

#include <string>
#include <vector>

namespace lockstep {

struct OptionEntry {
  std::string key;
  /// As they would be typed on a command line.
  std::vector<std::string> values;
  bool is_list = false;
};

/// The keys at the top of a TOML file, and then those of `table`. Throws InputError.
std::vector<OptionEntry> read_option_file(const std::string& path, const std::string& table);

}  // namespace lockstep
