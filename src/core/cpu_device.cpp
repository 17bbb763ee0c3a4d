#include "core/cpu_device.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "core/cpu_stream.hpp"
#include "core/error.hpp"
#include "core/host.hpp"

namespace lockstep {

Buffer allocate_host_memory(Index bytes) {
  constexpr Index kCacheLine = 64;
  constexpr Index kHugePage = Index{2} << 20;
  if (bytes == 0) return {};

  const bool huge = bytes >= kHugePage;
  const auto alignment = static_cast<std::align_val_t>(huge ? kHugePage : kCacheLine);
  void* data = ::operator new(bytes, alignment, std::nothrow);
  if (data == nullptr) {
    throw Error(fmt::format("out of memory: could not allocate {}", format_bytes(bytes)));
  }
  if (huge) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // Only a hint.
  return {data, bytes, [alignment](void* memory) { ::operator delete(memory, alignment); }};
}

CpuDevice::CpuDevice(int threads) : threads_(threads), main_stream_(make_inline_stream(threads)) {}

std::string CpuDevice::name() const { return processor_name(); }

std::unique_ptr<Stream> CpuDevice::create_stream() {
  // A side stream competes with the main one for cores, and a few of them saturate memory.
  return make_worker_stream(std::max(1, threads_ / 4));
}

std::unique_ptr<Event> CpuDevice::create_event() { return make_cpu_event(); }

}  // namespace lockstep
