#include "comm/tcp/tcp_group.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>

#include "comm/deadline.hpp"
#include "comm/tcp/tcp_job.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

using tcp::Channel;
using tcp::Direction;

class TcpBatch final : public MessageBatch {
 public:
  TcpBatch(const HostGroup& group, tcp::Connections& connections, Channel channel,
           Index capacity = 0)
      : group_(group), connections_(connections), channel_(channel), capacity_(capacity) {
    connections_.reserve(capacity_);
  }
  ~TcpBatch() override {
    connections_.cancel(completion_);
    connections_.reserve(-capacity_);
  }

  void start(Direction direction, int peer, const tcp::Message& message) {
    connections_.start({channel_, group_.job_ranks()[peer], direction}, message, completion_);
  }
  void start_send(int to, const void* data, Index bytes, const char* /*operation*/) override {
    start(Direction::out, to, {const_cast<void*>(data), bytes});
  }
  void start_receive(int from, void* data, Index bytes, const char* /*operation*/) override {
    start(Direction::in, from, {data, bytes});
  }
  void finish(const char* operation) override { finish(operation, std::nullopt); }

  void finish(const char* operation, std::optional<int> peer) {
    try {
      Deadline(group_, operation, peer).poll([&] {
        require<Error>(!group_.job().has_abandoned_waits(),
                       "gave up on {}, since an earlier wait has failed", operation);
        return connections_.test(completion_);
      });
      if (!completion_.lost) return;
      group_.job().abandon_waits();
      throw Error(fmt::format("lost rank {} in {}, {}: {}", *completion_.lost, operation,
                              current_moment(), completion_.cause));
    } catch (const Error&) {
      connections_.cancel(completion_);  // Their buffers are about to end.
      throw;
    }
  }

 private:
  const HostGroup& group_;
  tcp::Connections& connections_;
  Channel channel_;
  Index capacity_;
  tcp::Completion completion_;
};

/// It has two channels, so that a collective never meets a message that names its peer.
class TcpGroup final : public HostGroup {
 public:
  static constexpr int kChannels = 2;

  TcpGroup(const std::shared_ptr<tcp::TcpJob>& job, Members members, Channel first_channel)
      : HostGroup(job, std::move(members)),
        job_(job),
        for_peers_(first_channel),
        for_collectives_(first_channel + 1) {}
  ~TcpGroup() override {
    job_->connections().close(for_peers_);
    job_->connections().close(for_collectives_);
  }

  std::unique_ptr<HostGroup> split(int color) const override {
    Members members = members_of_color(color);
    const Index first =
        std::ranges::find(job_ranks(), members.job_ranks.front()) - job_ranks().begin();
    const Channel channel = all_gather(job_->reserve_channels(kChannels))[first];
    return std::make_unique<TcpGroup>(job_, std::move(members), channel);
  }

  void barrier() const override {
    TcpBatch batch = batch_on(for_collectives_);
    for (int distance = 1; distance < size(); distance *= 2) {
      batch.start(Direction::in, neighbour(distance), {nullptr, 0});
      batch.start(Direction::out, neighbour(-distance), {nullptr, 0});
      batch.finish("a barrier");
    }
  }

  void send(int to, const void* data, Index bytes) const override {
    if (bytes == 0) return;
    TcpBatch batch = batch_on(for_peers_);
    batch.start(Direction::out, to, {const_cast<void*>(data), bytes, true});
    batch.finish("a send", to);
  }

  void receive(int from, void* data, Index bytes) const override {
    if (bytes == 0) return;
    TcpBatch batch = batch_on(for_peers_);
    batch.start(Direction::in, from, {data, bytes});
    batch.finish("a receive", from);
  }

  std::unique_ptr<MessageBatch> make_batch(Index capacity) const override {
    return std::make_unique<TcpBatch>(*this, job_->connections(), for_peers_, capacity);
  }

  /// Down a binomial tree, on the connections of the all-gather: so it runs from rank 0 backwards.
  void broadcast_bytes(void* data, Index bytes) const override {
    constexpr const char* kOperation = "a broadcast of host data";
    const auto place = static_cast<unsigned>((size() - rank()) % size());
    const auto from = static_cast<int>(std::bit_floor(place));
    TcpBatch batch = batch_on(for_collectives_);
    if (from > 0) batch.start(Direction::in, neighbour(from), {data, bytes});
    batch.finish(kOperation);
    for (int distance = std::max(1, 2 * from); std::cmp_less(place + distance, size());
         distance *= 2)
      batch.start(Direction::out, neighbour(-distance), {data, bytes});
    batch.finish(kOperation);
  }

  /// Bruck's algorithm: in each round a rank doubles the run of parts that starts with its own.
  void all_gather_bytes(const void* own, void* all, Index bytes) const override {
    if (bytes == 0) return;
    auto* const parts = static_cast<std::byte*>(all);
    std::memcpy(parts + rank() * bytes, own, bytes);
    TcpBatch batch = batch_on(for_collectives_);
    const auto move_run = [&](Direction direction, int peer, int first, int count) {
      const int before_wrap = std::min(count, size() - first);
      batch.start(direction, peer, {parts + first * bytes, before_wrap * bytes});
      if (count > before_wrap) batch.start(direction, peer, {parts, (count - before_wrap) * bytes});
    };
    for (int distance = 1; distance < size(); distance *= 2) {
      const int count = std::min(distance, size() - distance);
      move_run(Direction::in, neighbour(distance), neighbour(distance), count);
      move_run(Direction::out, neighbour(-distance), rank(), count);
      batch.finish("an exchange of host data");
    }
  }

  /// A finished send is in the kernel's hands, and nothing is buffered here.
  void make_progress(const char* /*operation*/) const override {}

 private:
  TcpBatch batch_on(Channel channel) const { return {*this, job_->connections(), channel}; }
  int neighbour(int distance) const { return (rank() + size() + distance) % size(); }

  std::shared_ptr<tcp::TcpJob> job_;
  Channel for_peers_;
  Channel for_collectives_;
};

}  // namespace

std::unique_ptr<HostGroup> make_tcp_group(const Rendezvous& rendezvous, const StallPolicy& policy) {
  const auto job = std::make_shared<tcp::TcpJob>(rendezvous, policy);
  HostGroup::Members members{rendezvous.rank, std::vector<int>(rendezvous.size), job->host_ranks()};
  std::iota(members.job_ranks.begin(), members.job_ranks.end(), 0);
  return std::make_unique<TcpGroup>(job, std::move(members), 0);
}

}  // namespace lockstep
