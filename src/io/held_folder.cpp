#include "io/held_folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <utility>

#include "io/input_file.hpp"

namespace lockstep {

HeldFolder::HeldFolder(std::filesystem::path path)
    : path_(std::move(path)), folder_(open(path_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)) {
  if (!folder_.is_open()) reject_unreadable(path_);
}

bool HeldFolder::is_in_place() const {
  struct stat held{};
  struct stat named{};
  // Any other fault of a network's file system may pass.
  if (fstat(folder_.get(), &held) != 0 || stat(path_.c_str(), &named) != 0)
    return errno != ENOENT && errno != ENOTDIR && errno != ESTALE;
  return held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

void HeldFolder::require_in_place(Reach reach) const {
  if (is_in_place()) return;
  throw Error(
      path_.string() + " has been removed or replaced under this job, which writes no more there",
      reach);
}

}  // namespace lockstep
