#include "comm/activity.hpp"

#include <fmt/format.h>

#include <atomic>
#include <chrono>

namespace lockstep {
namespace {

struct ProcessState {
  std::atomic<Index> step = 0;
  std::atomic<int> waiters = 0;
  std::atomic<const char*> awaited = nullptr;
  std::atomic<int> slow_works = 0;
  std::atomic<const char*> slow_work = nullptr;
  std::atomic<double> progressed_at = 0;
};

constinit ProcessState process;

double clock_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Activity current_activity() {
  return {process.step, process.waiters > 0 ? process.awaited.load() : nullptr,
          process.slow_works > 0 ? process.slow_work.load() : nullptr,
          clock_seconds() - process.progressed_at};
}

std::string current_moment() {
  return process.step > 0 ? fmt::format("at step {}", process.step.load())
                          : "before the first step";
}

void note_step(Index step) { process.step = step; }
void note_progress() { process.progressed_at = clock_seconds(); }

Waiting::Waiting(const char* operation) {
  process.awaited = operation;
  ++process.waiters;
}

Waiting::~Waiting() {
  note_progress();
  --process.waiters;
}

SlowWork::SlowWork(const char* name) : outer_(process.slow_work.exchange(name)) {
  note_progress();
  ++process.slow_works;
}

SlowWork::~SlowWork() {
  // Two threads may end theirs in any order.
  if (outer_ != nullptr) process.slow_work = outer_;
  --process.slow_works;
}

}  // namespace lockstep
