#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "comm/job.hpp"
#include "core/index.hpp"

namespace lockstep {

/// "rank 2", or "ranks 0, 1, 3"
std::string name_ranks(const std::vector<int>& ranks);

/// Transports count in `int`, so one message has at most so many bytes.
inline constexpr Index kLongestMessage = Index{1} << 30;

/// Sends and receives that are in flight together. Those between two ranks of a group are matched
/// in the order in which they were started, and must be of one size.
class MessageBatch : public Interface {
 public:
  virtual void start_send(int to, const void* data, Index bytes, const char* operation) = 0;
  virtual void start_receive(int from, void* data, Index bytes, const char* operation) = 0;
  /// Waits for all, and leaves the batch empty.
  virtual void finish(const char* operation) = 0;
};

/// Some ranks of a job, numbered from 0, and blocking exchanges of host data between them.
/// Gradients and weights travel by a Communicator instead. All calls are collective but those that
/// name a peer, and every wait keeps to a Deadline.
class HostGroup : public Interface {
 public:
  struct Message {
    int peer;
    void* data;
    Index bytes;
  };

  struct Members {
    int rank = 0;
    /// Each one's number in the job, by which errors name it.
    std::vector<int> job_ranks;
    /// Those on this host, this one included, in ascending order.
    std::vector<int> host_ranks;
  };

  int rank() const { return members_.rank; }
  int size() const { return static_cast<int>(members_.job_ranks.size()); }
  bool is_root() const { return rank() == 0; }
  const std::vector<int>& job_ranks() const { return members_.job_ranks; }
  const std::vector<int>& host_ranks() const { return members_.host_ranks; }

  Job& job() const { return *job_; }
  double timeout() const { return job_->timeout(); }
  void set_timeout(double seconds) const { job_->set_timeout(seconds); }

  // What a transport implements.

  /// The ranks that give this one's `color`, in their present order. The new group's messages meet
  /// no other's, and it may outlive this one.
  virtual std::unique_ptr<HostGroup> split(int color) const = 0;
  virtual void barrier() const = 0;
  /// Returns once the receiver has begun to receive, so that messages never pile up there.
  virtual void send(int to, const void* data, Index bytes) const = 0;
  virtual void receive(int from, void* data, Index bytes) const = 0;
  /// Up to `capacity` messages at a time need no allocation.
  virtual std::unique_ptr<MessageBatch> make_batch(Index capacity) const = 0;
  /// From rank 0.
  virtual void broadcast_bytes(void* data, Index bytes) const = 0;
  virtual void all_gather_bytes(const void* own, void* all, Index bytes) const = 0;
  /// Not collective. Lets messages move that are still buffered in this process.
  virtual void make_progress(const char* operation) const = 0;

  // What is built on that.

  /// Two ranks must list what passes between them in the same order.
  void batch_send_recv(std::span<const Message> outgoing, std::span<const Message> incoming,
                       const char* operation) const;

  /// Every rank's value, by rank.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> all_gather(const T& value) const {
    std::vector<T> values(size());
    all_gather_bytes(&value, values.data(), sizeof(T));
    return values;
  }
  std::vector<std::string> all_gather(const std::string& text) const;

  /// Rank 0's.
  std::string broadcast(std::string text) const;

  /// In place, with the same bits on all ranks.
  void sum(std::span<double> values) const;

  /// Unless all ranks state the same facts, all throw MismatchError, naming the first that differs.
  void require_agreement(const std::vector<std::string>& facts) const;

  /// Runs `work`, which must not communicate. If it throws on any rank, every rank throws the
  /// lowest such rank's error, so that nobody is left waiting.
  template <class Work>
  auto run_and_sync_errors(const Work& work) const {
    if constexpr (std::is_void_v<decltype(work())>) {
      share_failure_of(work);
    } else {
      std::unique_ptr<decltype(work())> result;
      share_failure_of([&] { result = std::make_unique<decltype(work())>(work()); });
      return std::move(*result);
    }
  }

 protected:
  HostGroup(std::shared_ptr<Job> job, Members members)
      : job_(std::move(job)), members_(std::move(members)) {}

  /// For split(). Collective.
  Members members_of_color(int color) const;
  const std::shared_ptr<Job>& shared_job() const { return job_; }

 private:
  void share_failure_of(const std::function<void()>& work) const;

  std::shared_ptr<Job> job_;
  Members members_;
};

}  // namespace lockstep
