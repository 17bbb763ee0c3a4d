#include "study/collective_costs.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace lockstep {
namespace {

/// One of NCCL's algorithms in one protocol. The figures are those of its src/graph/tuning.cc, in
/// microseconds, for NVLink within a host.
struct NcclProtocol {
  double base;
  double within_host;
  double between_hosts;
  /// Of the links' rate.
  double share;
};

// LL, LL128 and Simple.
constexpr std::array kRings{NcclProtocol{6.6, 0.6, 2.7, 0.5}, NcclProtocol{14, 1.9, 4, 0.92},
                            NcclProtocol{8.4, 3.4, 14, 1}};
constexpr std::array kTrees{NcclProtocol{6.8, 0.6, 5, 0.92 / 3.8},
                            NcclProtocol{14, 1.25, 8.5, 0.92 * 120 / 128},
                            NcclProtocol{8.4, 4, 14, 0.92}};

struct Spread {
  double ranks;
  double hosts;
  double rate;
};

Spread spread_of(RankSet set, const Machine& machine) {
  const Index hosts =
      std::min<Index>(set.count, ceil_div(Index{set.count} * set.stride, machine.ranks_per_host));
  // Sets that interleave share each host's ports.
  const Index sharing =
      machine.has_port_per_rank ? std::min<Index>(set.stride, machine.ranks_per_host) : 1;
  return {static_cast<double>(set.count), static_cast<double>(hosts),
          hosts > 1 ? machine.network_rate / static_cast<double>(sharing) : machine.link_rate};
}

/// NCCL takes the protocol that its model finds fastest.
double fastest(const std::array<NcclProtocol, 3>& protocols, double hops_within,
               double hops_between, double transfer_seconds, const Machine& machine) {
  // The figures are for a machine on which a tiny collective of two ranks takes about this long.
  constexpr double kUsualLatency = 10;
  double least = std::numeric_limits<double>::infinity();
  for (const auto& [base, within_host, between_hosts, share] : protocols) {
    const double latency = base + hops_within * within_host + hops_between * between_hosts;
    least = std::min(least, latency * machine.latency / kUsualLatency + transfer_seconds / share);
  }
  return least;
}

}  // namespace

double reduce_scatter_seconds(double sent_bytes, RankSet ranks, const Machine& machine) {
  if (ranks.count == 1) return 0;
  const auto [count, hosts, rate] = spread_of(ranks, machine);
  if (machine.is_gpu) return fastest(kRings, count - hosts, hosts - 1, sent_bytes / rate, machine);
  // A CPU rank meets the others of its host, and one of each other host.
  return machine.latency * (count / hosts - 1 + hosts - 1) + sent_bytes / rate;
}

double all_reduce_seconds(double sent_bytes, RankSet ranks, const Machine& machine) {
  if (ranks.count == 1) return 0;
  if (!machine.is_gpu) return 2 * reduce_scatter_seconds(sent_bytes / 2, ranks, machine);
  const auto [count, hosts, rate] = spread_of(ranks, machine);
  const double ring =
      fastest(kRings, 2 * (count - hosts), 2 * (hosts - 1), sent_bytes / rate, machine);
  // A tree is a chain within each host, and sends the whole array up and down.
  const double tree = fastest(kTrees, 2 * (count / hosts - 1), 2 * std::log2(hosts),
                              sent_bytes * count / (count - 1) / rate, machine);
  return std::min(ring, tree);
}

}  // namespace lockstep
