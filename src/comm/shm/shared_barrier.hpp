#pragma once

#include <cstdint>
#include <vector>

#include "comm/host_group.hpp"
#include "comm/shm/shared_window.hpp"

namespace lockstep {

/// A barrier for ranks that share memory. A waiting rank sleeps, which leaves its core to backward.
class SharedBarrier {
 public:
  /// Collective, and fails, as SharedWindow's constructor does.
  SharedBarrier(const HostGroup& world, std::vector<int> group);

  /// Writes made before it are visible to the group after it. Names a late rank in its time-out.
  void arrive_and_wait(const char* operation);

 private:
  std::uint32_t& arrivals_of(int rank) const;
  void wait_for(int peer, const char* operation) const;

  const HostGroup& world_;
  std::vector<int> group_;
  SharedWindow counters_;
  std::uint32_t arrivals_ = 0;
};

}  // namespace lockstep
