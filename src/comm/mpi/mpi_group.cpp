#include "comm/mpi/mpi_group.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <utility>

#include "comm/deadline.hpp"
#include "comm/mpi/roll_call.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

void await(const HostGroup& group, std::span<MPI_Request> requests, const char* operation,
           std::optional<int> peer = std::nullopt) {
  Deadline(group, operation, peer).poll([&] {
    int done = 0;
    check_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        operation);
    return done != 0;
  });
}

class MpiBatch final : public MessageBatch {
 public:
  MpiBatch(const HostGroup& group, MPI_Comm comm, Index capacity) : group_(group), comm_(comm) {
    requests_.reserve(capacity);
  }

  void start_send(int to, const void* data, Index bytes, const char* operation) override {
    check_mpi(
        MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, to, 0, comm_, &requests_.emplace_back()),
        operation);
  }
  void start_receive(int from, void* data, Index bytes, const char* operation) override {
    check_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, from, 0, comm_,
                        &requests_.emplace_back()),
              operation);
  }
  void finish(const char* operation) override {
    if (requests_.empty()) return;
    await(group_, requests_, operation);
    requests_.clear();
  }

 private:
  const HostGroup& group_;
  MPI_Comm comm_;
  std::vector<MPI_Request> requests_;
};

class MpiGroup final : public HostGroup {
 public:
  MpiGroup(std::shared_ptr<Job> job, Members members, MpiComm comm)
      : HostGroup(std::move(job), std::move(members)), comm_(std::move(comm)) {}

  std::unique_ptr<HostGroup> split(int color) const override {
    // This finds a late rank, which the blocking call below could not name.
    Members members = members_of_color(color);
    MpiComm part = comm_.split(members.job_ranks.front(), job().stall_policy());
    return std::make_unique<MpiGroup>(shared_job(), std::move(members), std::move(part));
  }

  void barrier() const override {
    run("a barrier", {}, [&](MPI_Request* request) { return MPI_Ibarrier(comm_.get(), request); });
  }

  void send(int to, const void* data, Index bytes) const override {
    run_in_parts("a send", to, bytes, [&](Index first, int count, MPI_Request* request) {
      return MPI_Issend(static_cast<const char*>(data) + first, count, MPI_BYTE, to, 0, comm_.get(),
                        request);
    });
  }

  void receive(int from, void* data, Index bytes) const override {
    run_in_parts("a receive", from, bytes, [&](Index first, int count, MPI_Request* request) {
      return MPI_Irecv(static_cast<char*>(data) + first, count, MPI_BYTE, from, 0, comm_.get(),
                       request);
    });
  }

  std::unique_ptr<MessageBatch> make_batch(Index capacity) const override {
    return std::make_unique<MpiBatch>(*this, comm_.get(), capacity);
  }

  void broadcast_bytes(void* data, Index bytes) const override {
    run_in_parts("a broadcast of host data", {}, bytes,
                 [&](Index first, int count, MPI_Request* request) {
                   return MPI_Ibcast(static_cast<char*>(data) + first, count, MPI_BYTE, 0,
                                     comm_.get(), request);
                 });
  }

  void all_gather_bytes(const void* own, void* all, Index bytes) const override {
    require(bytes <= kLongestMessage, "cannot all-gather {} bytes of host data", bytes);
    const auto count = static_cast<int>(bytes);
    run("an exchange of host data", {}, [&](MPI_Request* request) {
      return MPI_Iallgather(own, count, MPI_BYTE, all, count, MPI_BYTE, comm_.get(), request);
    });
  }

  void make_progress(const char* operation) const override {
    int found = 0;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm_.get(), &found, MPI_STATUS_IGNORE),
              operation);
  }

 private:
  template <class Start>
  void run(const char* operation, std::optional<int> peer, const Start& start) const {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(start(&request), operation);
    await(*this, {&request, 1}, operation, peer);
  }

  template <class Start>
  void run_in_parts(const char* operation, std::optional<int> peer, Index bytes,
                    const Start& start) const {
    for (Index first = 0; first < bytes; first += kLongestMessage) {
      const auto count = static_cast<int>(std::min(kLongestMessage, bytes - first));
      run(operation, peer, [&](MPI_Request* request) { return start(first, count, request); });
    }
  }

  MpiComm comm_;
};

class MpiJob final : public Job {
 public:
  MpiJob(const MpiComm& comm, const StallPolicy& policy, bool allows_threads)
      : Job(policy), allows_threads_(allows_threads) {
    if (allows_threads && comm.size() > 1) roll_call_.emplace(comm.get(), *this);
  }

  std::string host_name() const override { return host_name_; }
  bool allows_threads() const override { return allows_threads_; }
  std::vector<RankStatus> call_roll(double seconds) override {
    if (!roll_call_ || mpi_is_finalized()) return {};
    return roll_call_->ask(seconds);
  }

 private:
  void stop_progress() override { RollCall::silence_all(); }

  std::string host_name_ = mpi_host_name();
  bool allows_threads_;
  std::optional<RollCall> roll_call_;
};

/// What the ranks tell each other before they have a group.
struct Introduction {
  int first_rank_of_host;
  int threading;
};

std::vector<Introduction> introduce(const MpiComm& comm, const StallPolicy& policy) {
  constexpr const char* kOperation = "finding the hosts";
  const Watchdog watchdog(policy, kOperation);
  Introduction own{comm.rank(), MPI_THREAD_SINGLE};
  check_mpi(MPI_Query_thread(&own.threading), kOperation);
  check_mpi(MPI_Bcast(&own.first_rank_of_host, 1, MPI_INT, 0, comm.split_by_host().get()),
            kOperation);
  std::vector<Introduction> all(comm.size());
  check_mpi(MPI_Allgather(&own, 2, MPI_INT, all.data(), 2, MPI_INT, comm.get()), kOperation);
  return all;
}

}  // namespace

std::unique_ptr<HostGroup> make_mpi_group(MPI_Comm comm, const StallPolicy& policy) {
  const StallPolicy aborting = with_mpi_abort(policy);
  MpiComm own(comm, aborting);
  const std::vector<Introduction> ranks = introduce(own, aborting);
  HostGroup::Members members{own.rank(), std::vector<int>(ranks.size()), {}};
  std::iota(members.job_ranks.begin(), members.job_ranks.end(), 0);
  for (const int rank : members.job_ranks) {
    if (ranks[rank].first_rank_of_host == ranks[members.rank].first_rank_of_host)
      members.host_ranks.push_back(rank);
  }
  const bool allows_threads =
      std::ranges::count(ranks, MPI_THREAD_MULTIPLE, &Introduction::threading) == std::ssize(ranks);
  auto job = std::make_shared<MpiJob>(own, aborting, allows_threads);
  return std::make_unique<MpiGroup>(std::move(job), std::move(members), std::move(own));
}

}  // namespace lockstep
