#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <thread>

namespace lockstep {

/// Collective work that each rank runs on a thread, over a HostGroup of its own, while training
/// goes on. Its waits for other ranks count against the time-out only once this rank waits for it.
/// Until then they hold nobody up, and training itself notices a rank that is lost.
class BackgroundWork {
 public:
  explicit BackgroundWork(std::function<void()> work);
  BackgroundWork(const BackgroundWork&) = delete;
  BackgroundWork& operator=(const BackgroundWork&) = delete;
  /// Waits, and drops any error.
  ~BackgroundWork() { is_awaited_ = true; }

  /// The one that the calling thread runs, or null.
  static const BackgroundWork* current();

  bool is_awaited() const { return is_awaited_; }
  bool has_failed() const { return has_failed_; }
  /// Once only. Throws what the work threw.
  void finish();

 private:
  std::atomic<bool> is_awaited_ = false;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace lockstep
