#pragma once

#include <optional>
#include <string>

#include "comm/activity.hpp"
#include "comm/host_group.hpp"
#include "core/stopwatch.hpp"

namespace lockstep {

/// Bounds one wait for other ranks, in a loop that polls.
class Deadline {
 public:
  /// `peer` is the one that is awaited, if that is known.
  Deadline(const HostGroup& world, const char* operation, std::optional<int> peer = std::nullopt)
      : world_(world), operation_(operation), peer_(peer), waiting_(operation) {}

  /// Returns the seconds waited so far. After the time-out it throws, naming the step, the
  /// operation and the late ranks, unless they are only busy with SlowWork.
  double check();

  /// Calls `is_done` until it says so, without hogging a core.
  template <class IsDone>
  void poll(const IsDone& is_done) {
    while (!is_done()) pause();
  }

 private:
  void pause();
  /// Nothing, if the wait is to go on.
  std::optional<std::string> find_late_ranks() const;

  const HostGroup& world_;
  const char* operation_;
  std::optional<int> peer_;
  Waiting waiting_;
  Stopwatch lap_;
  double waited_ = 0;
  /// Of those, the seconds in which the wait held nobody up.
  double excused_ = 0;
  int extensions_ = 0;
  std::optional<std::string> late_;
};

}  // namespace lockstep
