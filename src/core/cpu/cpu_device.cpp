#include "core/cpu/cpu_device.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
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
  const auto alignment = static_cast<std::align_val_t>(huge ? kHugePage : kCacheLine);
  auto* base = static_cast<std::byte*>(::operator new(offset + bytes, alignment, std::nothrow));
  if (base == nullptr) {
    throw Error(fmt::format("out of memory: could not allocate {}", format_bytes(bytes)));
  }
  if (huge) madvise(base, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint.
  return {base + offset, bytes, [=](void*) { ::operator delete(base, alignment); }};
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
