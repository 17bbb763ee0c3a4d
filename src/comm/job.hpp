#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "comm/watchdog.hpp"
#include "core/device.hpp"

namespace lockstep {

/// What a rank answers to a roll call.
enum class RankStatus : std::uint8_t {
  /// Stopped, dead or cut off.
  silent,
  /// In its own code, or stuck in slow work.
  elsewhere,
  waiting,
  /// In slow work that makes progress.
  working,
};

/// What a HostGroup shares with all that are split from it.
class Job : public Interface {
 public:
  /// How many seconds one wait for other ranks may take.
  double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }
  StallPolicy stall_policy() const { return {timeout_, on_stall_}; }

  virtual std::string host_name() const = 0;
  /// Whether, on all ranks, a second thread may send and receive.
  virtual bool allows_threads() const = 0;
  /// By rank; or nothing, if nobody can be asked. It takes `seconds` only if a rank is silent.
  virtual std::vector<RankStatus> call_roll(double seconds) = 0;
  /// This rank's answer to one.
  RankStatus own_status() const;
  /// A wait has been given up. From now on, nothing may write to its buffers in the background.
  void abandon_waits() {
    has_abandoned_waits_ = true;
    stop_progress();
  }
  bool has_abandoned_waits() const { return has_abandoned_waits_; }

 protected:
  explicit Job(StallPolicy policy)
      : timeout_(policy.timeout), on_stall_(std::move(policy.on_stall)) {}

 private:
  virtual void stop_progress() = 0;

  std::atomic<double> timeout_;
  std::atomic<bool> has_abandoned_waits_ = false;
  std::function<void(const std::string&)> on_stall_;
};

}  // namespace lockstep
