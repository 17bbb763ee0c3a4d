#include "comm/watchdog.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

#include "comm/activity.hpp"
#include "core/nap.hpp"

namespace lockstep {
namespace {

/// False if it was asked to stop first. It counts naps, so that a suspended job is not late.
bool outlast(const std::stop_token& stop, double seconds) {
  constexpr std::chrono::duration<double> kNap(0.1);
  for (Index naps = 0; static_cast<double>(naps) * kNap.count() < seconds; ++naps) {
    if (!nap(stop, kNap)) return false;
  }
  return true;
}

}  // namespace

std::string describe_stall(double timeout, std::string_view late, std::string_view operation) {
  const char* work = current_activity().slow_work;
  return fmt::format("gave up after {:g} s of waiting for {} in {}{}{}, {}", timeout, late,
                     operation, work != nullptr ? " during " : "", work != nullptr ? work : "",
                     current_moment());
}

Watchdog::Watchdog(const StallPolicy& policy, const char* operation) {
  thread_ = std::jthread([=](const std::stop_token& stop) {
    if (!outlast(stop, policy.timeout)) return;
    const std::string cause = describe_stall(policy.timeout, "the other ranks", operation);
    static_cast<void>(std::fprintf(stderr, "lockstep: error: %s\n", cause.c_str()));
    if (policy.on_stall) return policy.on_stall(cause);
    std::_Exit(1);
  });
}

}  // namespace lockstep
