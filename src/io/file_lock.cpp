#include "io/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <chrono>
#include <thread>

#include "core/error.hpp"
#include "core/host.hpp"
#include "core/stopwatch.hpp"

namespace lockstep {

FileLock::FileLock(const std::filesystem::path& path)
    : file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  // The ranks of a job that has just been killed take a moment to go.
  constexpr double kPatience = 2;
  if (!file_.is_open()) reject("cannot write {}: {}", path.string(), describe_errno(errno));
  for (const Stopwatch waited; flock(file_.get(), LOCK_EX | LOCK_NB) != 0;) {
    if (errno != EWOULDBLOCK && errno != EINTR) return;
    require<UsageError>(waited.seconds() < kPatience, "another job is writing to {}",
                        path.parent_path().string());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  is_held_ = true;
}

}  // namespace lockstep
