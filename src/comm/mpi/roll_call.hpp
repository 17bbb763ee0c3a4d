#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/job.hpp"
#include "comm/mpi/mpi.hpp"

namespace lockstep {

/// Lets a rank that has waited too long ask the others what they are doing. A thread answers for
/// this one, so it needs MPI_THREAD_MULTIPLE. Nothing is sent until somebody asks.
class RollCall {
 public:
  /// Collective.
  RollCall(MPI_Comm comm, const Job& job);
  RollCall(const RollCall&) = delete;
  RollCall& operator=(const RollCall&) = delete;
  ~RollCall();

  /// By rank. It takes `seconds` only if one is silent.
  std::vector<RankStatus> ask(double seconds);
  /// For good, and for all of this process that exist. Any polling would let MPI write to the
  /// buffers of a wait that has been given up.
  static void silence_all();

 private:
  void listen() noexcept;
  void signal(int rank, int tag) const;

  MpiComm comm_;
  const Job& job_;
  int rank_;
  Index generation_;
  std::mutex asking_;
  std::vector<std::atomic<RankStatus>> answers_;
  int finalize_hook_ = MPI_KEYVAL_INVALID;
  std::jthread listener_;
};

}  // namespace lockstep
