#include "comm/shm/shared_barrier.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>
#include <utility>

#include "comm/deadline.hpp"

namespace lockstep {
namespace {

// std::atomic::wait works within one process only. Every outcome of these calls, an error too,
// just sends the caller back to look at the word.
void sleep_while(std::uint32_t& word, std::uint32_t value) {
  const timespec nap{.tv_sec = 0, .tv_nsec = 5'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &nap, nullptr, 0);
}

void wake_all(std::uint32_t& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace

SharedBarrier::SharedBarrier(const HostGroup& world, std::vector<int> group)
    : world_(world), group_(std::move(group)), counters_(world, group_, sizeof arrivals_) {}

std::uint32_t& SharedBarrier::arrivals_of(int rank) const {
  return *reinterpret_cast<std::uint32_t*>(counters_.segment(rank));
}

void SharedBarrier::arrive_and_wait(const char* operation) {
  std::uint32_t& own = arrivals_of(world_.rank());
  std::atomic_ref(own).store(++arrivals_, std::memory_order_release);
  wake_all(own);
  for (const int peer : group_) wait_for(peer, operation);
}

void SharedBarrier::wait_for(int peer, const char* operation) const {
  constexpr double kSpinSeconds = 20e-6;  // About what falling asleep and waking would cost.
  std::uint32_t& counter = arrivals_of(peer);
  // A peer is never more than one barrier behind or ahead, so the count may wrap.
  const std::uint32_t behind = arrivals_ - 1;
  const auto is_behind = [&] {
    return std::atomic_ref(counter).load(std::memory_order_acquire) == behind;
  };
  if (!is_behind()) return;
  for (Deadline deadline(world_, operation, peer); is_behind();) {
    if (deadline.check() < kSpinSeconds) continue;
    sleep_while(counter, behind);
    // The peer may be held up by a host that still needs a message buffered in this process.
    if (std::ssize(group_) < world_.size()) world_.make_progress(operation);
  }
}

}  // namespace lockstep
