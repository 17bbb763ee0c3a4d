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

NewFile::NewFile(fs::path path, Index kept)
    : path_(std::move(path)),
      file_(open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  if (!file_.is_open() || ftruncate(file_.get(), kept) != 0) fail(path_);
}

void NewFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail(path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void NewFile::start_sync() {
  // Only a hint: a failure to write is for fsync to report.
  sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

void NewFile::sync() {
  if (fsync(file_.get()) != 0) fail(path_);
}

void write_new_file(const fs::path& path, std::string_view bytes) {
  NewFile file(path);
  file.write(bytes);
  file.sync();
}

void make_folder(const fs::path& path) {
  fs::path prefix;
  for (const fs::path& part : fs::absolute(path)) {
    prefix /= part;
    std::error_code error;
    if (fs::is_directory(prefix, error)) continue;
    fs::create_directory(prefix, error);
    require(!error, "cannot create {}: {}", prefix.string(), error.message());
    sync_path(prefix.parent_path());
  }
}

void rename_path(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail(to);
  sync_path(fs::absolute(to).parent_path());
}

void remove_path(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) throw Error(fmt::format("cannot remove {}: {}", path.string(), error.message()));
}

fs::path draft_of(const fs::path& path) { return path.string() + ".partial"; }

void publish(const fs::path& path) {
  sync_path(draft_of(path));
  rename_path(draft_of(path), path);
}

void replace_file(const fs::path& path, std::string_view bytes) {
  remove_path(draft_of(path));
  write_new_file(draft_of(path), bytes);
  publish(path);
}

void retract(const fs::path& path) {
  remove_path(draft_of(path));
  if (!fs::exists(fs::symlink_status(path))) return;
  rename_path(path, draft_of(path));
  remove_path(draft_of(path));
}

}  // namespace lockstep
