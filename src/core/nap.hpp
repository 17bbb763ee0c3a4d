#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stop_token>

namespace lockstep {

/// Sleeps, for a thread that polls. False, and at once, if it has been asked to stop.
inline bool nap(const std::stop_token& stop, std::chrono::duration<double> period) {
  std::mutex unshared;
  std::unique_lock lock(unshared);
  thread_local std::condition_variable_any alarm;  // Making one allocates.
  return !alarm.wait_for(lock, stop, period, [&] { return stop.stop_requested(); });
}

}  // namespace lockstep
