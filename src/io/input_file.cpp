#include "io/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <locale>
#include <utility>

#include "core/error.hpp"
#include "core/host.hpp"

namespace lockstep {

bool is_there(const std::filesystem::path& path) {
  std::error_code unreadable;
  return std::filesystem::exists(std::filesystem::symlink_status(path, unreadable));
}

std::string extension_of(const std::filesystem::path& path) {
  std::string extension = path.extension().string();
  for (char& letter : extension) letter = std::tolower(letter, std::locale::classic());
  return extension;
}

void reject_unreadable(const std::filesystem::path& path) {
  const int code = errno;
  const bool is_dangling = code == ENOENT && is_there(path);
  const std::string message = fmt::format(
      "cannot read {}: {}", path.string(),
      is_dangling ? "it is a link to a file that does not exist" : describe_errno(code));
  if (code == ENOENT || code == ENOTDIR || code == EIO) throw InputError(message);
  throw AccessError(message);
}

FileStamp FileStamp::of(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return {status.st_ino, status.st_size,
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

InputFile::InputFile(std::filesystem::path path)
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!file_.is_open() || fstat(file_.get(), &status) != 0) reject_unreadable(path_);
  require(S_ISREG(status.st_mode), "cannot read {}: it is not a regular file", path_.string());
  size_ = status.st_size;
}

void InputFile::read(Range bytes, void* to) const {
  for (Index done = 0; done < bytes.size();) {
    const ssize_t got =
        pread(file_.get(), static_cast<char*>(to) + done, bytes.size() - done, bytes.begin + done);
    if (got < 0 && errno != EINTR) reject_unreadable(path_);
    require(got != 0, "{} is cut short", path_.string());
    if (got > 0) done += got;
  }
}

std::string InputFile::read(Range bytes) const {
  require(bytes.end <= size_, "{} is cut short", path_.string());
  std::string text(bytes.size(), '\0');
  read(bytes, text.data());
  return text;
}

}  // namespace lockstep
