#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

/// Runs a program from PATH with all its output in a new `log`, and returns its status as a shell
/// would give it. It is told to end if this process does.
int run_logged(const std::vector<std::string>& command, const std::filesystem::path& log);

}  // namespace lockstep
