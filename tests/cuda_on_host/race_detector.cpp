#include "cuda_on_host/race_detector.hpp"

#include <link.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/threads.hpp"

// They are null in a program that is linked without the sanitizer.
#pragma weak __tsan_acquire
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_release
#pragma weak __tsan_switch_to_fiber
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] void AnnotateBenignRaceSized(const char* file, int line,
                                                      const volatile void* first, std::size_t bytes,
                                                      const char* reason);

namespace lockstep::emulation::races {
namespace {

enum class Scope : std::uint8_t { none, threads, blocks };

/// Blocks this far apart count as one. It is prime, so that no usual stride hides a race.
constexpr unsigned kBlockIdentities = 13;

/// Shared memory is thread_local here, and so lies in the program's own thread-local storage.
void overlook_shared_memory() {
  dl_iterate_phdr(
      [](dl_phdr_info* program, std::size_t /*bytes*/, void* /*nothing*/) {
        for (const auto& segment : std::span(program->dlpi_phdr, program->dlpi_phnum)) {
          if (segment.p_type != PT_TLS) continue;
          AnnotateBenignRaceSized(__FILE__, __LINE__, program->dlpi_tls_data, segment.p_memsz,
                                  "each block has its own");
        }
        return 1;
      },
      nullptr);
}

Scope chosen_scope() {
  if (&__tsan_create_fiber == nullptr) return Scope::none;
  const std::string_view name = text_setting("LOCKSTEP_RACES", "threads");
  if (name == "threads") return Scope::threads;
  if (name != "blocks") die("LOCKSTEP_RACES must be threads or blocks");
  overlook_shared_memory();
  return Scope::blocks;
}

Scope scope = Scope::none;
void* host = nullptr;
std::array<void*, kIdentities> fibers{};

// Only the addresses of these matter.
std::uint64_t started;
std::uint64_t ended;
/// A thread may reach the next barrier before another has left the last, but not the one after.
std::array<std::uint64_t, 2> barriers;

}  // namespace

unsigned identity_of(unsigned thread) {
  if (scope == Scope::none) return 0;
  return scope == Scope::threads ? thread : blockIdx.x % kBlockIdentities;
}

void begin_grid() {
  static const Scope chosen = chosen_scope();
  scope = chosen;
  if (scope == Scope::none) return;
  host = __tsan_get_current_fiber();
  // A new fiber follows all that its maker has seen, which must include no part of this grid.
  const unsigned count = scope == Scope::threads ? blockDim.x : kBlockIdentities;
  for (void*& fiber : std::span(fibers).first(count)) {
    if (fiber == nullptr) fiber = __tsan_create_fiber(0);
  }
}

void begin_block() {
  if (scope != Scope::none) __tsan_release(&started);
}

void end_block() {
  if (scope == Scope::threads) __tsan_acquire(&ended);
}

void end_grid() {
  if (scope != Scope::none) __tsan_acquire(&ended);
}

void enter(unsigned thread) {
  if (scope != Scope::none)
    __tsan_switch_to_fiber(fibers[identity_of(thread)], __tsan_switch_to_fiber_no_sync);
}

void leave() {
  if (scope != Scope::none) __tsan_switch_to_fiber(host, __tsan_switch_to_fiber_no_sync);
}

void begin_thread() {
  if (scope != Scope::none) __tsan_acquire(&started);
}

void end_thread() {
  if (scope != Scope::none) __tsan_release(&ended);
}

void arrive_at_barrier(unsigned number) {
  if (scope == Scope::threads) __tsan_release(&barriers[number % 2]);
}

void pass_barrier(unsigned number) {
  if (scope == Scope::threads) __tsan_acquire(&barriers[number % 2]);
}

}  // namespace lockstep::emulation::races
