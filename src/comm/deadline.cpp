#include "comm/deadline.hpp"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>
#include <utility>

#include "comm/background_work.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

/// Those of `ranks` that are not waiting, and have no excuse; or nothing.
std::string name_culprits(const std::vector<RankStatus>& statuses, const std::vector<int>& ranks) {
  std::string culprits;
  for (const RankStatus fault : {RankStatus::elsewhere, RankStatus::silent}) {
    std::vector<int> late = ranks;
    std::erase_if(late, [&](int rank) { return statuses[rank] != fault; });
    if (late.empty()) continue;
    culprits += fmt::format("{}{}{}", culprits.empty() ? "" : " and ", name_ranks(late),
                            fault == RankStatus::silent ? " (silent)" : "");
  }
  return culprits;
}

}  // namespace

double Deadline::check() {
  // Found at the last call, so that the caller has had one more look since the roll call.
  if (late_) {
    world_.job().abandon_waits();
    throw Error(describe_stall(world_.timeout(), *late_, operation_));
  }
  // A longer gap between two polls means that this process, and likely the job, was suspended.
  constexpr double kLongestLap = 0.5;
  const double lap = std::min(std::exchange(lap_, {}).seconds(), kLongestLap);
  waited_ += lap;
  if (const BackgroundWork* background = BackgroundWork::current()) {
    require<Error>(!world_.job().has_abandoned_waits(), "gave up on {}, as training has",
                   operation_);
    if (!background->is_awaited()) excused_ += lap;
  }
  if (waited_ - excused_ > (1 + extensions_) * world_.timeout()) {
    late_ = find_late_ranks();
    ++extensions_;
  }
  return waited_;
}

void Deadline::pause() {
  // A transport moves data only while it is polled. A wait this long is for a peer, not for data.
  constexpr double kEagerSeconds = 2e-3;
  if (check() < kEagerSeconds) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(
        std::chrono::microseconds(BackgroundWork::current() != nullptr ? 500 : 50));
  }
}

std::optional<std::string> Deadline::find_late_ranks() const {
  const std::string awaited = peer_ ? name_ranks({world_.job_ranks()[*peer_]}) : "the other ranks";
  const std::vector<RankStatus> statuses =
      world_.job().call_roll(std::max(1.0, world_.timeout() / 50));
  if (statuses.empty()) {
    const bool may_be_slow =
        current_activity().slow_work != nullptr && extensions_ < SlowWork::kPatience;
    return may_be_slow ? std::nullopt : std::optional(awaited);
  }

  if (std::string culprits = name_culprits(statuses, world_.job_ranks()); !culprits.empty())
    return culprits;
  if (std::ranges::count(statuses, RankStatus::working) > 0) return std::nullopt;
  // All of this group are waiting, and so perhaps for a rank of another.
  std::vector<int> everybody(statuses.size());
  std::iota(everybody.begin(), everybody.end(), 0);
  const std::string outsiders = name_culprits(statuses, everybody);
  return outsiders.empty() ? awaited : outsiders;
}

}  // namespace lockstep
