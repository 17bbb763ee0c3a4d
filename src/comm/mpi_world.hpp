#pragma once

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "comm/mpi.hpp"
#include "core/index.hpp"

namespace lockstep {

/// The ranks of a job, and blocking exchanges of host data between them. Gradients and weights
/// travel by a Communicator instead. All calls but send() and receive() are collective.
class MpiWorld {
 public:
  static constexpr double kDefaultTimeout = 600;

  explicit MpiWorld(MPI_Comm comm = MPI_COMM_WORLD, double timeout = kDefaultTimeout);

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

  void barrier() const;

  /// Returns once the receiver has begun to receive, so that messages never pile up there.
  void send(int to, const void* data, Index bytes) const;
  void receive(int from, void* data, Index bytes) const;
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
  void finish(MPI_Request& request, std::string_view operation) const;

  MpiComm comm_;
  double timeout_;
  int rank_ = 0;
  int size_ = 0;
  bool allows_threads_ = false;
  std::vector<int> host_ranks_;
  std::string host_name_;
};

}  // namespace lockstep
