#include "comm/tcp/tcp_job.hpp"

#include <sys/utsname.h>

#include <fstream>
#include <sstream>
#include <utility>

#include "core/error.hpp"

namespace lockstep::tcp {
namespace {

/// Starts what a rank tells the others in place of its address, if it has none.
constexpr char kFailed = '!';

std::string own_host_name() {
  utsname system{};
  require<Error>(uname(&system) == 0, "cannot read this host's name");
  return static_cast<const char*>(system.nodename);
}

/// The name alone would not do: hosts made from one image often share it.
std::string identity_of_host(const std::string& name) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot + name;
}

}  // namespace

TcpJob::TcpJob(const Rendezvous& rendezvous, const StallPolicy& policy)
    : Job(policy),
      host_name_(own_host_name()),
      next_channel_((Channel{rendezvous.rank} + 1) << 32) {
  const auto& [rank, size, address, listen_address, all_gather] = rendezvous;
  require<OptionError>(rank >= 0 && rank < size, "`rank` must be from 0 to {}, not {}", size - 1,
                       rank);
  require<OptionError>(all_gather != nullptr, "`all_gather` must be given");
  raise_open_file_limit();
  const std::string own_host = identity_of_host(host_name_);
  std::string own;
  try {
    require<Error>(!address.empty(), "`address` is empty");
    listener_ = std::make_unique<Listener>(listen_address.value_or(address), *this);
    own = fmt::format("{} {} {} {}", listener_->port(), listener_->secret(), address, own_host);
  } catch (const Error& error) {
    own = kFailed + std::string(error.what());
  }

  const std::vector<std::string> all = all_gather(own);
  require<MismatchError>(std::ssize(all) == size && all[rank] == own,
                         "`all_gather` must return the bytes of all {} ranks, by rank", size);
  std::vector<Peer> peers(size);
  for (int other = 0; other < size; ++other) {
    if (all[other].starts_with(kFailed))
      throw Error(fmt::format("{} (on rank {})", all[other].substr(1), other), Reach::all_ranks);
    std::istringstream fields(all[other]);
    std::string host;
    std::getline(fields >> peers[other].port >> peers[other].secret >> peers[other].host >> std::ws,
                 host);
    if (host == own_host) host_ranks_.push_back(other);
  }
  connections_ = std::make_unique<Connections>(*listener_, rank, std::move(peers));
}

Channel TcpJob::reserve_channels(int count) { return next_channel_.fetch_add(count); }

std::vector<RankStatus> TcpJob::call_roll(double seconds) {
  return connections_->call_roll(seconds);
}

}  // namespace lockstep::tcp
