#include "comm/shm/shared_window.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include <cerrno>
#include <random>
#include <string>

#include "core/error.hpp"
#include "core/file_descriptor.hpp"
#include "core/host.hpp"

namespace lockstep {
namespace {

[[noreturn]] void fail(std::string_view action, int code = errno) {
  throw Error(fmt::format("cannot {} shared memory in /dev/shm: {}", action, describe_errno(code)));
}

/// A segment's name, which lives just long enough for the peers to open it.
class SegmentName {
 public:
  SegmentName() : name_(fmt::format("/lockstep-{}-{:x}", getpid(), std::random_device()())) {}
  SegmentName(const SegmentName&) = delete;
  SegmentName& operator=(const SegmentName&) = delete;
  ~SegmentName() { shm_unlink(name_.c_str()); }

  const std::string& get() const { return name_; }

 private:
  std::string name_;
};

void require_room(const FileDescriptor& file, Index bytes, Index ranks) {
  // Open MPI has sparse files of its own there, and dies of a bus error if they cannot fill.
  constexpr Index kMpiBytesPerRank = Index{8} << 20;
  struct statvfs space{};
  if (fstatvfs(file.get(), &space) != 0) fail("measure");
  const auto free_bytes = static_cast<Index>(space.f_bavail * space.f_frsize);
  const Index needed = (bytes + kMpiBytesPerRank) * ranks;
  if (space.f_blocks != 0 && free_bytes < needed) {  // No blocks means no limit.
    throw Error(fmt::format("/dev/shm has {} free, and {} is needed", format_bytes(free_bytes),
                            format_bytes(needed)));
  }
}

Buffer map(const FileDescriptor& file, Index bytes, int protection) {
  void* data = mmap(nullptr, bytes, protection, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) fail("map");
  return {data, bytes, [bytes](void* memory) { munmap(memory, bytes); }};
}

Buffer map_anothers(const std::string& name, Index bytes, bool writable) {
  const FileDescriptor file(shm_open(name.c_str(), writable ? O_RDWR : O_RDONLY, 0));
  if (!file.is_open()) fail("open another rank's");
  return map(file, bytes, writable ? PROT_READ | PROT_WRITE : PROT_READ);
}

}  // namespace

SharedWindow::SharedWindow(const HostGroup& world, std::span<const int> group, Index bytes,
                           Segments segments)
    : segments_(world.size()), bytes_(bytes), is_common_(segments == Segments::one_for_all) {
  const bool has_own = !is_common_ || world.rank() == group.front();
  FileDescriptor own;
  {
    const SegmentName name;
    world.run_and_sync_errors([&] {
      if (!has_own) return;
      own = FileDescriptor(shm_open(name.get().c_str(), O_RDWR | O_CREAT | O_EXCL, 0600));
      if (!own.is_open()) fail("create");
      require_room(own, is_common_ ? bytes / std::ssize(group) : bytes,
                   std::ssize(world.host_ranks()));
      segments_[world.rank()] = map(own, bytes, PROT_READ | PROT_WRITE);
    });
    const std::vector<std::string> names = world.all_gather(name.get());
    world.run_and_sync_errors([&] {
      for (const int peer : is_common_ ? group.first(1) : group) {
        if (peer == world.rank()) continue;
        segments_[is_common_ ? world.rank() : peer] = map_anothers(names[peer], bytes, is_common_);
      }
    });
  }
  // With the name gone, no kill can leak the pages. Claiming them now turns what would be a bus
  // error in mid-run into an error code.
  world.run_and_sync_errors([&] {
    int code = has_own ? EINTR : 0;
    while (code == EINTR) code = posix_fallocate(own.get(), 0, bytes);
    if (code != 0) fail("reserve", code);
  });
}

}  // namespace lockstep
