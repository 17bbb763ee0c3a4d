#pragma once

#include <optional>
#include <span>
#include <string>

#include "comm/activity.hpp"
#include "comm/mpi/mpi_group.hpp"
#include "core/stopwatch.hpp"

namespace lockstep {

/// Bounds one wait for other ranks, in a loop that polls.
class Deadline {
 public:
  /// `peer` is the one that is awaited, if that is known.
  Deadline(const MpiWorld& world, const char* operation, std::optional<int> peer = std::nullopt)
      : world_(world), operation_(operation), peer_(peer), waiting_(operation) {}

  /// Returns the seconds waited so far. After the time-out it throws, naming the step, the
  /// operation and the late ranks, unless they are only busy with SlowWork.
  double check();

 private:
  /// Nothing, if the wait is to go on.
  std::optional<std::string> find_late_ranks() const;

  const MpiWorld& world_;
  const char* operation_;
  std::optional<int> peer_;
  Waiting waiting_;
  Stopwatch lap_;
  double waited_ = 0;
  int extensions_ = 0;
  std::optional<std::string> late_;
};

/// Drives the requests to their end without hogging a core.
void await(const MpiWorld& world, std::span<MPI_Request> requests, const char* operation,
           std::optional<int> peer = std::nullopt);

}  // namespace lockstep
