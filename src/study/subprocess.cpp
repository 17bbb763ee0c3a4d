#include "study/subprocess.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/error.hpp"
#include "core/file_descriptor.hpp"
#include "core/host.hpp"

namespace lockstep {

int run_logged(const std::vector<std::string>& command, const std::filesystem::path& log) {
  constexpr int kNotFound = 127;
  const FileDescriptor input(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const FileDescriptor output(open(log.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!output.is_open()) reject<Error>("cannot write {}: {}", log.string(), describe_errno(errno));
  std::vector<std::string> words = command;
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();

  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (input.is_open()) dup2(input.get(), STDIN_FILENO);
    dup2(output.get(), STDOUT_FILENO);
    dup2(output.get(), STDERR_FILENO);
    execvp(pointers[0], pointers.data());
    _exit(kNotFound);
  }
  int status = 0;
  while (child < 0 || waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) reject<Error>("cannot run {}: {}", command.front(), describe_errno(errno));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace lockstep
