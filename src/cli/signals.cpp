#include "cli/signals.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <utility>

#include "comm/activity.hpp"
#include "core/environment.hpp"
#include "io/token_file.hpp"

namespace lockstep {
namespace {

constinit std::atomic<StopSignal> strongest = StopSignal::none;
constinit std::atomic<bool> catches_termination = false;
constinit std::atomic<bool> reports_termination = false;
/// It sends SIGTERM more than once, and SIGKILL when it means that.
constinit std::atomic<bool> is_under_slurm = false;
constinit std::atomic<bool> is_supervised = false;
/// On the steady clock, or 0.
constinit std::atomic<std::int64_t> terminated_at_ms = 0;

void handle(int signal, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

void note(StopSignal signal) {
  if (signal > strongest) strongest = signal;
}

/// Into a fixed buffer, fmt neither allocates nor locks.
template <class... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  std::array<char, 4096> text{};
  const char* end =
      fmt::format_to_n(text.data(), text.size(), format, std::forward<Args>(args)...).out;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), end - text.data());
}

void end_by(int signal) {
  handle(signal, SIG_DFL);
  static_cast<void>(std::raise(signal));
}

/// `timeout`, for one, sends its signal twice: to the process, and to its group.
bool is_second_termination(int signal) {
  if (signal == SIGTERM && is_under_slurm) return false;
  using namespace std::chrono;
  constexpr std::int64_t kEchoMs = 50;
  const std::int64_t now =
      duration_cast<milliseconds>(steady_clock::now().time_since_epoch()).count();
  std::int64_t first = 0;
  return !terminated_at_ms.compare_exchange_strong(first, now) && now - first > kEchoMs;
}

void on_termination(int signal) {
  const bool ends_now = !catches_termination || is_second_termination(signal);
  if (const Activity activity = current_activity(); reports_termination && activity.step > 0) {
    const bool waits = activity.awaited != nullptr;
    say("lockstep: terminated at step {}{}{}{}\n", activity.step,
        waits ? ", waiting for the other ranks in " : "", waits ? activity.awaited : "",
        ends_now ? "" : "; saving first, if all ranks live");
  }
  if (ends_now) end_by(signal);
  note(signal == SIGINT ? StopSignal::sigint : StopSignal::sigterm);
}

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const char* path = TokenFile::path_mapped_at(info->si_addr);
  if (path == nullptr) return end_by(signal);
  if (is_supervised) say("lockstep-event: final\n");
  say("lockstep: error: {} has been truncated during the run, or its disk has failed\n", path);
  _exit(1);
}

}  // namespace

const char* name_of(StopSignal signal) {
  return std::array{"", "SIGUSR1", "SIGINT", "SIGTERM"}[static_cast<std::size_t>(signal)];
}

void catch_signals() {
  handle(SIGPIPE, SIG_IGN);
  handle(SIGUSR1, [](int /*signal*/) { note(StopSignal::sigusr1); });
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

void catch_termination() {
  catches_termination = true;
  is_under_slurm = !environment("SLURM_JOB_ID").empty();
  is_supervised = !environment("LOCKSTEP_SUPERVISED").empty();
  for (const int signal : {SIGTERM, SIGINT}) handle(signal, on_termination);
  // mpirun kills its ranks within a second of either, so launch/run sends these in their place.
  handle(SIGUSR2, [](int /*signal*/) { note(StopSignal::sigterm); });
  handle(SIGALRM, [](int /*signal*/) { note(StopSignal::sigint); });
}

StopSignal stop_signal() { return strongest; }

void report_termination() {
  reports_termination = true;
  handle(SIGTERM, on_termination);
}

}  // namespace lockstep
