#include "io/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <utility>

#include "core/cpu_device.hpp"
#include "core/error.hpp"
#include "core/file_descriptor.hpp"
#include "core/host.hpp"

namespace lockstep {

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  // A process gets about 65,000 mappings, and a folder of documents can hold more files than that.
  constexpr Index kSmallestMapped = Index{64} << 10;
  const auto fail = [this] { reject("cannot read {}: {}", path_.string(), describe_errno(errno)); };
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const FileDescriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file.is_open() || fstat(file.get(), &status) != 0) fail();
  require(S_ISREG(status.st_mode), "cannot read {}: it is not a regular file", path_.string());

  const Index size = status.st_size;
  if (size == 0) return;
  if (size < kSmallestMapped) {
    mapping_ = allocate_host_memory(size);
    const ssize_t got = read(file.get(), mapping_.data(), size);
    if (got < 0) fail();
    require(got == size, "cannot read {}: it changed while it was read", path_.string());
    return;
  }
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) fail();
  mapping_ = {data, size, [size](void* memory) { munmap(memory, size); }};
}

}  // namespace lockstep
