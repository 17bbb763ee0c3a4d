#include "study/subprocess.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "core/error.hpp"
#include "core/file_descriptor.hpp"
#include "core/host.hpp"

namespace lockstep {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

volatile std::sig_atomic_t waited_child = 0;
volatile std::sig_atomic_t ending_signal = 0;

/// While it lives, a signal that would end this process ends the child first.
class SignalRelay {
 public:
  explicit SignalRelay(pid_t child) {
    waited_child = child;
    for (auto& [number, earlier] : handlers_) {
      earlier = std::signal(number, relay);
      if (earlier == SIG_IGN) static_cast<void>(std::signal(number, SIG_IGN));
    }
  }
  SignalRelay(const SignalRelay&) = delete;
  SignalRelay& operator=(const SignalRelay&) = delete;
  ~SignalRelay() {
    for (const auto& [number, earlier] : handlers_) static_cast<void>(std::signal(number, earlier));
    if (ending_signal != 0) static_cast<void>(std::raise(ending_signal));
  }

 private:
  static void relay(int number) {
    ending_signal = number;
    kill(waited_child, SIGTERM);
  }

  std::array<std::pair<int, void (*)(int)>, 2> handlers_{{{SIGINT, SIG_DFL}, {SIGTERM, SIG_DFL}}};
};

}  // namespace

int run_logged(const std::vector<std::string>& command, const std::filesystem::path& log) {
  constexpr int kNotFound = 127;
  const FileDescriptor input(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const FileDescriptor output(open(log.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!output.is_open()) reject<Error>("cannot write {}: {}", log.string(), describe_errno(errno));
  std::vector<std::string> words = command;
  const std::vector<char*> pointers = pointers_to(words);

  const pid_t child = fork();
  if (child == 0) {
    setpgid(0, 0);  // Ctrl-C is to reach it once, through this process.
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (input.is_open()) dup2(input.get(), STDIN_FILENO);
    dup2(output.get(), STDOUT_FILENO);
    dup2(output.get(), STDERR_FILENO);
    execvp(pointers[0], pointers.data());
    _exit(kNotFound);
  }
  if (child < 0) reject<Error>("cannot run {}: {}", command.front(), describe_errno(errno));
  const SignalRelay relay(child);
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) reject<Error>("cannot run {}: {}", command.front(), describe_errno(errno));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

Coprocess::Coprocess(std::vector<std::string> command) : name_(command.front()) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    reject<Error>("cannot run {}: {}", name_, describe_errno(errno));
  socket_ = FileDescriptor(ends[0]);
  const FileDescriptor theirs(ends[1]);
  // No fork(), which some of MPI's transports cannot survive.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDOUT_FILENO);
  const int fault =
      posix_spawnp(&child_, name_.c_str(), &actions, nullptr, pointers_to(command).data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (fault != 0) reject<Error>("cannot run {}: {}", name_, describe_errno(fault));
}

Coprocess::~Coprocess() {
  socket_ = FileDescriptor();
  while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::string Coprocess::ask(std::string_view line) {
  const auto moved = [&](ssize_t bytes) -> std::size_t {
    require<Error>(bytes > 0 || (bytes < 0 && errno == EINTR), "{} ended without an answer", name_);
    return bytes > 0 ? bytes : 0;
  };
  while (!line.empty())
    line.remove_prefix(moved(send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL)));
  std::string answer;
  for (std::array<char, 4096> part{}; !answer.ends_with('\n');)
    answer.append(part.data(), moved(recv(socket_.get(), part.data(), part.size(), 0)));
  return answer;
}

}  // namespace lockstep
