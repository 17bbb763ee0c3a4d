#include "io/mapped_file.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/cpu/cpu_device.hpp"
#include "io/input_file.hpp"

namespace lockstep {

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  // A process gets about 65,000 mappings, and a folder of documents can hold more files than that.
  constexpr Index kSmallestMapped = Index{64} << 10;
  const InputFile file(path_);
  const Index size = file.size();
  if (size < kSmallestMapped) {
    mapping_ = allocate_host_memory(size);
    file.read({0, size}, mapping_.data());
    return;
  }
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) reject_unreadable(path_);
  mapping_ = {data, size, [size](void* memory) { munmap(memory, size); }};
}

// These are only hints. A small file is soon in memory anyway.
constexpr Index kLargeFile = Index{64} << 20;

void MappedFile::expect_scattered_reads() const {
  if (size() >= kLargeFile) madvise(mapping_.data(), size(), MADV_RANDOM);
}

void MappedFile::prefetch(Range bytes) const {
  const Index first = bytes.begin - bytes.begin % getpagesize();
  if (size() >= kLargeFile) madvise(mapping_.as<char>() + first, bytes.end - first, MADV_WILLNEED);
}

void MappedFile::release(Range bytes) const {
  // The kernel maps a touched page's neighbours too.
  constexpr Index kHugePage = Index{2} << 20;
  const Index first = bytes.begin - bytes.begin % kHugePage;
  const Index end = std::min(size(), ceil_div(bytes.end, kHugePage) * kHugePage);
  if (size() >= kLargeFile) madvise(mapping_.as<char>() + first, end - first, MADV_DONTNEED);
}

}  // namespace lockstep
