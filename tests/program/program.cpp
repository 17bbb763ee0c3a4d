#include "program/program.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <cstdlib>
#include <sstream>

#include "support/device.hpp"

namespace lockstep::test {

std::vector<std::string> Outcome::messages() const {
  std::vector<std::string> found;
  std::istringstream lines(err);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("lockstep: ")) found.push_back(line);
  }
  return found;
}

std::string shell_quoted(const std::string& text) {
  std::string quoted = "'";
  for (const char letter : text)
    quoted += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
  return quoted + "'";
}

Outcome run_shell(const std::string& command) {
  const TempFolder folder;
  const std::string redirected =
      fmt::format("({}) </dev/null >{} 2>{}", command, shell_quoted(folder / "out"),
                  shell_quoted(folder / "err"));
  const int status =
      std::system(redirected.c_str());  // NOLINT(bugprone-command-processor, concurrency-mt-unsafe)
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"),
          read_file(folder / "err")};
}

std::string program_on(int ranks, const std::string& mpirun_options) {
  if (ranks == 0) return shell_quoted(LOCKSTEP_PROGRAM);
  return fmt::format("{} --oversubscribe -np {} {} {}", shell_quoted(LOCKSTEP_MPIRUN), ranks,
                     mpirun_options, shell_quoted(LOCKSTEP_PROGRAM));
}

std::string with_fault(const std::string& fault, int rank, const std::string& at, int count) {
  return fmt::format(
      "--bind-to none -x LD_PRELOAD={} -x FAULT={} -x FAULT_RANK={} -x FAULT_AT={} -x "
      "FAULT_COUNT={}",
      shell_quoted(LOCKSTEP_FAULT_INJECTOR), fault, rank, at, count);
}

Outcome during_run(const std::string& command, const std::string& out, const std::string& action) {
  return run_shell(fmt::format(
      "{} & JOB=$!; until [ -s {} ] || ! kill -0 $JOB; do sleep 0.02; done; {}; wait $JOB", command,
      shell_quoted(out + "/metrics.jsonl"), action));
}

std::string tiny_run(const std::string& out) {
  return fmt::format("train --data {} --model {} --out {} --steps 4 --warmup 2{}",
                     shell_quoted(fixture("parity/text.txt")),
                     shell_quoted(fixture("parity/start")), shell_quoted(out),
                     zero_under_test() > 1 ? fmt::format(" --zero {}", zero_under_test()) : "");
}

Json read_summary(const std::string& run) { return Json::parse(read_file(run + "/summary.json")); }

std::vector<Json> read_metrics(const std::string& run) {
  std::vector<Json> records;
  std::istringstream lines(read_file(run + "/metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) records.push_back(Json::parse(line));
  return records;
}

}  // namespace lockstep::test
