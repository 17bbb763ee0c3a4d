#include "cuda_on_host/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <span>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "cuda_on_host/emulation.hpp"

namespace lockstep::emulation {
namespace {

constexpr Index kAlignment = 256;
constexpr Index kGuardBytes = Index{1} << 20;
constexpr std::byte kNanByte{0xff};
/// Larger allocations stay sparse beyond this.
constexpr Index kMostPoisonedBytes = Index{2} << 20;

/// Lets AddressSanitizer catch what stays within the pages.
void forbid([[maybe_unused]] std::span<std::byte> bytes, [[maybe_unused]] bool forbidden) {
#ifdef __SANITIZE_ADDRESS__
  (forbidden ? __asan_poison_memory_region : __asan_unpoison_memory_region)(bytes.data(),
                                                                            bytes.size());
#endif
}

struct Allocation {
  Space space;
  std::span<std::byte> pages;
  std::span<std::byte> bytes;
  bool mapped = true;
  int ordinal = current_ordinal();

  /// What the alignment leaves between the bytes and the guard page.
  std::span<std::byte> slack() const {
    return {std::to_address(bytes.end()), std::to_address(pages.end())};
  }

  void protect(bool open) {
    if (mprotect(pages.data(), pages.size(), open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
      die("mprotect failed");
    mapped = open;
  }
};

struct Heap {
  std::map<const void*, Allocation> allocations;
  std::vector<Allocation*> mapped;
  bool all_mapped = false;
  Index device_bytes = 0;

  Allocation* find(const void* data) {
    const auto after = allocations.upper_bound(data);
    return after == allocations.begin() ? nullptr : &std::prev(after)->second;
  }

  void map(Allocation& allocation) {
    if (allocation.mapped) return;
    allocation.protect(true);
    mapped.push_back(&allocation);
  }
};

Heap& heap() {
  static Heap instance;
  return instance;
}

}  // namespace

Index total_bytes() { return setting("LOCKSTEP_EMULATED_BYTES", Index{4} << 30); }
Index free_bytes() { return total_bytes() - heap().device_bytes; }

void* allocate(Space space, Index bytes) {
  unmap_all();
  if (space == Space::device && bytes > free_bytes()) return nullptr;
  const Index aligned = round_up(bytes, kAlignment);
  const Index paged = round_up(aligned, sysconf(_SC_PAGESIZE));
  void* region = mmap(nullptr, paged + 2 * kGuardBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) return nullptr;

  const std::span pages(static_cast<std::byte*>(region) + kGuardBytes, paged);
  Allocation allocation{space, pages, pages.last(aligned).first(bytes)};
  allocation.protect(true);
  std::ranges::fill(pages.first(std::min(paged, kMostPoisonedBytes)), kNanByte);
  std::ranges::fill(allocation.slack(), kNanByte);
  forbid(pages.first(paged - aligned), true);
  forbid(allocation.slack(), true);
  if (space == Space::device) {
    allocation.protect(false);
    heap().device_bytes += bytes;
  }
  heap().allocations.emplace(allocation.bytes.data(), allocation);
  return allocation.bytes.data();
}

bool release(Space space, void* data) {
  unmap_all();
  const auto found = heap().allocations.find(data);
  if (found == heap().allocations.end() || found->second.space != space) return false;
  Allocation& allocation = found->second;
  allocation.protect(true);
  forbid(allocation.slack(), false);
  if (std::ranges::count(allocation.slack(), kNanByte) != std::ssize(allocation.slack())) {
    die("something wrote past the end of an allocation");
  }
  // The addresses stay taken, so that a later use crashes.
  madvise(allocation.pages.data(), allocation.pages.size(), MADV_DONTNEED);
  allocation.protect(false);
  if (space == Space::device) heap().device_bytes -= std::ssize(allocation.bytes);
  heap().allocations.erase(found);
  return true;
}

bool holds(Space space, const void* data, Index bytes) {
  const Allocation* allocation = heap().find(data);
  if (allocation == nullptr || allocation->space != space) return false;
  const Index offset = static_cast<const std::byte*>(data) - allocation->bytes.data();
  return offset + bytes <= std::ssize(allocation->bytes);
}

int ordinal_of(const void* data) {
  return device_can_reach(data, 1) ? heap().find(data)->ordinal : -2;
}

void map(const void* data) {
  if (holds(Space::device, data, 0)) heap().map(*heap().find(data));
}

void map_all() {
  if (std::exchange(heap().all_mapped, true)) return;
  for (auto& [start, allocation] : heap().allocations) heap().map(allocation);
}

void unmap_all() {
  for (Allocation* allocation : heap().mapped) allocation->protect(false);
  heap().mapped.clear();
  heap().all_mapped = false;
}

}  // namespace lockstep::emulation
