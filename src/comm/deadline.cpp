#include "comm/deadline.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "comm/mpi/roll_call.hpp"
#include "core/error.hpp"

namespace lockstep {

double Deadline::check() {
  // Found at the last call, so that the caller has had one more look since the roll call.
  if (late_) {
    RollCall::silence_all();
    throw Error(describe_stall(world_.timeout(), *late_, operation_));
  }
  // A longer gap between two polls means that this process, and likely the job, was suspended.
  constexpr double kLongestLap = 0.5;
  waited_ += std::min(std::exchange(lap_, {}).seconds(), kLongestLap);
  if (waited_ > (1 + extensions_) * world_.timeout()) {
    late_ = find_late_ranks();
    ++extensions_;
  }
  return waited_;
}

std::optional<std::string> Deadline::find_late_ranks() const {
  using Status = RollCall::Status;
  const std::string awaited = peer_ ? name_ranks({*peer_}) : "the other ranks";
  if (world_.roll_call() == nullptr || mpi_is_finalized()) {
    const bool may_be_slow =
        current_activity().slow_work != nullptr && extensions_ < SlowWork::kPatience;
    return may_be_slow ? std::nullopt : std::optional(awaited);
  }

  const std::vector<Status> statuses =
      world_.roll_call()->ask(std::max(1.0, world_.timeout() / 50));
  std::string culprits;
  for (const Status fault : {Status::elsewhere, Status::silent}) {
    std::vector<int> late;
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (statuses[rank] == fault) late.push_back(rank);
    }
    if (late.empty()) continue;
    culprits += fmt::format("{}{}{}", culprits.empty() ? "" : " and ", name_ranks(late),
                            fault == Status::silent ? " (silent)" : "");
  }
  if (!culprits.empty()) return culprits;
  return std::ranges::count(statuses, Status::working) > 0 ? std::nullopt : std::optional(awaited);
}

void await(const MpiWorld& world, std::span<MPI_Request> requests, const char* operation,
           std::optional<int> peer) {
  // MPI moves data only while it is polled. A wait this long is for a peer, not for data.
  constexpr double kEagerSeconds = 2e-3;
  for (Deadline deadline(world, operation, peer);;) {
    int done = 0;
    check_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        operation);
    if (done != 0) return;
    if (deadline.check() < kEagerSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace lockstep
