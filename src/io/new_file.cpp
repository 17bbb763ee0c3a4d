#include "io/new_file.hpp"

#include <fcntl.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "core/error.hpp"
#include "core/host.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const fs::path& path) {
  throw Error(fmt::format("cannot write {}: {}", path.string(), describe_errno(errno)));
}

void sync_path(const fs::path& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (!file.is_open() || (fsync(file.get()) != 0 && errno != EINVAL)) fail(path);
}

}  // namespace

NewFile::NewFile(fs::path path)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (!file_.is_open()) fail(path_);
}

void NewFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail(path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void NewFile::sync() {
  if (fsync(file_.get()) != 0) fail(path_);
}

void write_new_file(const fs::path& path, std::string_view bytes) {
  NewFile file(path);
  file.write(bytes);
  file.sync();
}

fs::path draft_of(const fs::path& path) { return path.string() + ".partial"; }

void publish(const fs::path& path) {
  sync_path(draft_of(path));
  if (std::rename(draft_of(path).c_str(), path.c_str()) != 0) fail(path);
  sync_path(fs::absolute(path).parent_path());
}

}  // namespace lockstep
