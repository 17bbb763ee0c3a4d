#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/mpi/mpi.hpp"

namespace lockstep {

/// Lets a rank that has waited too long ask the others what they are doing. A thread answers for
/// this one, so it needs MPI_THREAD_MULTIPLE. Nothing is sent until somebody asks.
class RollCall {
 public:
  enum class Status : std::uint8_t {
    /// Stopped, dead or cut off.
    silent,
    /// In its own code, or stuck in slow work.
    elsewhere,
    waiting,
    /// In slow work that makes progress.
    working,
  };

  /// Collective. `timeout` must outlive it.
  RollCall(MPI_Comm comm, const StallPolicy& policy, const std::atomic<double>& timeout);
  RollCall(const RollCall&) = delete;
  RollCall& operator=(const RollCall&) = delete;
  ~RollCall();

  /// By rank. It takes `seconds` only if one is silent.
  std::vector<Status> ask(double seconds);
  /// For good, and for all of this process that exist. Any polling would let MPI write to the
  /// buffers of a wait that has been given up.
  static void silence_all();

 private:
  Status own_status() const;
  void listen() noexcept;
  void signal(int rank, int tag) const;

  MpiComm comm_;
  const std::atomic<double>& timeout_;
  int rank_ = 0;
  Index generation_;
  std::mutex asking_;
  std::vector<std::atomic<Status>> answers_;
  int finalize_hook_ = MPI_KEYVAL_INVALID;
  std::jthread listener_;
};

}  // namespace lockstep
