#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "comm/mpi/mpi.hpp"
#include "core/index.hpp"

namespace lockstep {

class RollCall;

/// "rank 2", or "ranks 0, 1, 3"
std::string name_ranks(const std::vector<int>& ranks);

/// The ranks of a job, and blocking exchanges of host data between them. Gradients and weights
/// travel by a Communicator instead. All calls but send(), receive() and trade() are collective.
class MpiWorld {
 public:
  /// Some bytes to or from a rank, of which there are at most kLongestMessage.
  struct Message {
    int peer;
    void* data;
    Index bytes;
  };

  explicit MpiWorld(MPI_Comm comm = MPI_COMM_WORLD, const StallPolicy& policy = {});
  MpiWorld(const MpiWorld&) = delete;
  MpiWorld& operator=(const MpiWorld&) = delete;
  ~MpiWorld();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_root() const { return rank_ == 0; }
  /// The ranks on this host, this one included, in ascending order.
  const std::vector<int>& host_ranks() const { return host_ranks_; }
  const std::string& host_name() const { return host_name_; }
  MPI_Comm mpi() const { return comm_.get(); }
  /// Whether MPI was started with MPI_THREAD_MULTIPLE on all ranks.
  bool allows_threads() const { return allows_threads_; }

  /// How many seconds one wait for other ranks may take.
  double timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = seconds; }
  StallPolicy stall_policy() const { return {timeout_, on_stall_}; }
  /// Null for a lone rank, and where MPI allows no threads.
  RollCall* roll_call() const { return roll_call_.get(); }

  void barrier() const;

  /// Returns once the receiver has begun to receive, so that messages never pile up there.
  void send(int to, const void* data, Index bytes) const;
  void receive(int from, void* data, Index bytes) const;
  /// Any number at once. Two ranks must list what passes between them in the same order.
  void trade(std::span<const Message> outgoing, std::span<const Message> incoming,
             const char* operation) const;
  /// From rank 0.
  void broadcast(void* data, Index bytes) const;

  /// Every rank's value, by rank.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> all_gather(const T& value) const {
    std::vector<T> values(size_);
    all_gather_bytes(&value, values.data(), sizeof(T));
    return values;
  }
  std::vector<std::string> all_gather(const std::string& text) const;

  /// Rank 0's.
  std::string broadcast(std::string text) const;

  /// Unless all ranks state the same facts, all throw MismatchError, naming the first that differs.
  void require_agreement(const std::vector<std::string>& facts) const;

  /// Runs `work`, which must not communicate. If it throws on any rank, every rank throws the
  /// lowest such rank's error, so that nobody is left waiting.
  template <class Work>
  auto together(const Work& work) const {
    if constexpr (std::is_void_v<decltype(work())>) {
      share_failure_of(work);
    } else {
      std::unique_ptr<decltype(work())> result;
      share_failure_of([&] { result = std::make_unique<decltype(work())>(work()); });
      return std::move(*result);
    }
  }

 private:
  void share_failure_of(const std::function<void()>& work) const;
  void all_gather_bytes(const void* mine, void* all, Index bytes) const;

  MpiComm comm_;
  std::atomic<double> timeout_;
  std::function<void(const std::string&)> on_stall_;
  int rank_ = 0;
  int size_ = 0;
  bool allows_threads_ = false;
  std::vector<int> host_ranks_;
  std::string host_name_;
  std::unique_ptr<RollCall> roll_call_;
};

}  // namespace lockstep
