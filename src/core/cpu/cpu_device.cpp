#include "core/cpu/cpu_device.hpp"

#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "core/cpu/cpu_stream.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "core/stopwatch.hpp"

namespace lockstep {
namespace {

class CpuTimer final : public Timer {
 public:
  void start(Stream& stream) override {
    CpuStream::launch(stream, [this] { clock_ = {}; });
  }

  void stop(Stream& stream) override {
    CpuStream::launch(stream, [this] { seconds_ = clock_.seconds(); });
    stream.record(*stopped_);
  }

  void await() const override { stopped_->synchronize(); }
  double seconds() const override { return seconds_; }

 private:
  Stopwatch clock_;
  double seconds_ = 0;
  std::unique_ptr<Event> stopped_ = make_cpu_event();
};

}  // namespace

Buffer allocate_host_memory(Index bytes) {
  constexpr Index kCacheLine = 64;
  constexpr Index kHugePage = Index{2} << 20;
  if (bytes == 0) return {};

  static std::atomic<Index> huge_allocations = 0;
  const bool huge = bytes >= kHugePage;
  const Index offset = huge ? stagger_of(huge_allocations++) : 0;
  // Aligned here, not by operator new. Before 2.38, glibc does not reuse a freed aligned block for
  // the next of its size, so the heap would grow with each checkpoint and reference check.
  const std::size_t alignment = huge ? kHugePage : kCacheLine;
  std::size_t space = alignment + offset + bytes;
  void* const block = ::operator new(space, std::nothrow);
  if (block == nullptr) {
    throw Error(fmt::format("out of memory: could not allocate {}", format_bytes(bytes)));
  }
  void* base = block;
  std::align(alignment, offset + bytes, base, space);
  if (huge) madvise(base, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint.
  std::byte* const data = static_cast<std::byte*>(base) + offset;
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(block, data - static_cast<std::byte*>(block));
  ASAN_POISON_MEMORY_REGION(data + bytes, space - offset - bytes);
#endif
  return {data, bytes, [block](void*) { ::operator delete(block); }};
}

CpuDevice::CpuDevice(int threads) : threads_(threads), main_stream_(make_inline_stream(threads)) {}

std::string CpuDevice::name() const { return processor_name(); }

std::string CpuDevice::foreign_home_of(const void* address) const {
  return is_readable(address) ? "" : "GPU memory, or none at all";
}

std::unique_ptr<Stream> CpuDevice::create_stream() {
  // A side stream competes with the main one for cores, and a few of them saturate memory.
  return make_worker_stream(std::max(1, threads_ / 4));
}

std::unique_ptr<Event> CpuDevice::create_event() { return make_cpu_event(); }

std::unique_ptr<Timer> CpuDevice::create_timer() { return std::make_unique<CpuTimer>(); }

}  // namespace lockstep
