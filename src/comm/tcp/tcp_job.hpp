#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "comm/job.hpp"
#include "comm/tcp/connections.hpp"
#include "lockstep/rendezvous.hpp"

namespace lockstep::tcp {

class TcpJob final : public Job {
 public:
  /// Collective.
  TcpJob(const Rendezvous& rendezvous, const StallPolicy& policy);

  Connections& connections() const { return *connections_; }
  /// Those on this host, this one included.
  const std::vector<int>& host_ranks() const { return host_ranks_; }
  /// The first of `count` channels that no other call on any rank returns, none of them below 2^32.
  Channel reserve_channels(int count);

  std::string host_name() const override { return host_name_; }
  bool allows_threads() const override { return true; }
  std::vector<RankStatus> call_roll(double seconds) override;

 private:
  /// Each wait takes its own messages back as it is given up.
  void stop_progress() override {}

  std::string host_name_;
  std::atomic<Channel> next_channel_;
  std::vector<int> host_ranks_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Connections> connections_;
};

}  // namespace lockstep::tcp
