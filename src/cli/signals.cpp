#include "cli/signals.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "comm/activity.hpp"

namespace lockstep {
namespace {

constinit std::atomic<bool> stop_signal = false;

void handle(int signal, void (*handler)(int), int flags) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  sigaction(signal, &action, nullptr);
}

void say_where_and_end(int signal) {
  const Activity activity = current_activity();
  if (activity.step > 0) {
    // Into a fixed buffer, fmt neither allocates nor locks.
    std::array<char, 200> text{};
    const bool waits = activity.awaited != nullptr;
    const char* end =
        fmt::format_to_n(text.data(), text.size(), "lockstep: terminated at step {}{}{}\n",
                         activity.step, waits ? ", waiting for the other ranks in " : "",
                         waits ? activity.awaited : "")
            .out;
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), end - text.data());
  }
  static_cast<void>(std::raise(signal));
}

}  // namespace

void catch_signals() {
  handle(SIGPIPE, SIG_IGN, 0);
  handle(SIGUSR1, [](int /*signal*/) { stop_signal = true; }, SA_RESTART);
}

bool has_stop_signal() { return stop_signal; }

void report_termination() { handle(SIGTERM, say_where_and_end, static_cast<int>(SA_RESETHAND)); }

}  // namespace lockstep
