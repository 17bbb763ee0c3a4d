#pragma once

#include <string>
#include <vector>

#include "io/json.hpp"
#include "support/files.hpp"

namespace lockstep::test {

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;

  /// The lines of stderr that the program wrote, and not mpirun.
  std::vector<std::string> messages() const;
};

/// For a shell.
std::string shell_quoted(const std::string& text);
Outcome run_shell(const std::string& command);

/// The start of a command that runs the program on so many ranks, or with 0 without mpirun.
std::string program_on(int ranks, const std::string& mpirun_options = "--bind-to none");
inline Outcome run_program(int ranks, const std::string& arguments) {
  return run_shell(program_on(ranks) + " " + arguments);
}

/// Options of mpirun that have fault_injector.cpp strike a rank at its so-manyth call.
std::string with_fault(const std::string& fault, int rank, const std::string& at, int count = 1);
/// Runs `command` in the background and `action` once the run in `out` has logged a step, and gives
/// the command's outcome. In `action`, $JOB is the command's process.
Outcome during_run(const std::string& command, const std::string& out, const std::string& action);

/// Options for a run of a fraction of a second, on the fixture's model and text.
std::string tiny_run(const std::string& out);

Json read_summary(const std::string& run);
std::vector<Json> read_metrics(const std::string& run);

}  // namespace lockstep::test
