#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

struct RunOutcome {
  /// Why it failed, or nothing.
  std::string error{};
  /// Any run with such options would fail alike, on any number of ranks.
  bool is_bad_input = false;
};

/// Starts runs of `lockstep train`, one at a time.
struct Launcher {
  bool by_srun = false;
  /// More words for mpirun or srun.
  std::string options;

  /// Throws InputError if this process is itself a rank.
  static void require_no_launcher(const char* command);
  /// Waits for the run, all of whose output goes to a new `log`.
  RunOutcome train(Index ranks, const std::vector<std::string>& arguments,
                   const std::filesystem::path& log) const;
};

}  // namespace lockstep
