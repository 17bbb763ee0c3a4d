#include "cli/console.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "core/environment.hpp"
#include "core/file_descriptor.hpp"
#include "core/host.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kClearLine = "\r\033[K";

fs::path stdout_of(pid_t process) {
  std::error_code unknown;
  return fs::read_symlink(fmt::format("/proc/{}/fd/1", process), unknown);
}

pid_t parent_of(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  pid_t parent = 0;
  for (std::string word; status >> word && word != "PPid:";) {
  }
  status >> parent;
  return parent;
}

/// mpirun gives each rank a pseudo-terminal even when it writes to a log itself. So under it, what
/// counts is the output of the first ancestor that does not share ours.
fs::path final_stdout() {
  const fs::path own = stdout_of(getpid());
  pid_t process = getpid();
  if (!environment("OMPI_COMM_WORLD_SIZE").empty()) {
    while (process > 1 && stdout_of(process) == own) process = parent_of(process);
  }
  return stdout_of(process);
}

int terminal_columns() {
  if (isatty(STDOUT_FILENO) == 0 || environment("TERM") == "dumb") return 0;
  const std::string path = final_stdout().string();
  if (!path.starts_with("/dev/pts/") && !path.starts_with("/dev/tty")) return 0;
  const FileDescriptor terminal(open(path.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC));
  winsize size{};
  const bool known = terminal.is_open() && ioctl(terminal.get(), TIOCGWINSZ, &size) == 0;
  return known && size.ws_col > 0 ? size.ws_col : 80;
}

/// Only a result is worth failing for: a closed or full console is no reason to end a run.
bool put(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

}  // namespace

Console::Console(bool speaks) : speaks_(speaks), columns_(speaks_ ? terminal_columns() : 0) {}

void Console::reserve_stdout() {
  stdout_reserved_ = true;
  columns_ = 0;
}

void Console::result(std::string_view text) const {
  if (speaks_ && !put(stdout, text))
    throw Error("cannot write to stdout: " + describe_errno(errno));
}

void Console::line(std::string_view text) const {
  if (!speaks_) return;
  put(stdout_reserved_ ? stderr : stdout,
      fmt::format("{}{}\n", columns_ > 0 ? kClearLine : "", text));
}

void Console::notice(std::string_view text) const {
  if (speaks_) put(stderr, fmt::format("lockstep: {}\n", text));
}

void Console::tell_launcher(std::string_view event, std::string_view detail) const {
  if (speaks_ && !environment("LOCKSTEP_SUPERVISED").empty())
    put(stderr, fmt::format("lockstep-event: {} {}\n", event, detail));
}

void Console::status(std::string_view text) const {
  if (columns_ > 0) put(stdout, fmt::format("{}{}", kClearLine, text.substr(0, columns_ - 1)));
}

std::string with_commas(Index number) {
  std::string text = std::to_string(number);
  for (Index at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  return text;
}

}  // namespace lockstep
