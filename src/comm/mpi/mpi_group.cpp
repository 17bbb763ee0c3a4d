#include "comm/mpi/mpi_group.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <new>

#include "comm/deadline.hpp"
#include "comm/mpi/roll_call.hpp"
#include "core/error.hpp"

namespace lockstep {
namespace {

/// The lowest rank of `comm` that can share memory with this one.
int first_rank_of_host(MPI_Comm comm, int rank, const StallPolicy& policy) {
  const Watchdog watchdog(policy, "finding the hosts");
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host),
            "finding the hosts");
  const int status = MPI_Bcast(&rank, 1, MPI_INT, 0, host);
  check_mpi(MPI_Comm_free(&host), "finding the hosts");
  check_mpi(status, "finding the hosts");
  return rank;
}

}  // namespace

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t kMostNamed = 8;
  const auto named = std::span(ranks).first(std::min(ranks.size(), kMostNamed));
  const std::size_t more = ranks.size() - named.size();
  return fmt::format("rank{} {}{}", ranks.size() > 1 ? "s" : "", fmt::join(named, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

MpiWorld::MpiWorld(MPI_Comm comm, const StallPolicy& policy)
    : comm_(comm, policy), timeout_(policy.timeout), on_stall_(policy.on_stall) {
  int threading = 0;
  check_mpi(MPI_Query_thread(&threading), "start-up");
  check_mpi(MPI_Comm_rank(mpi(), &rank_), "start-up");
  check_mpi(MPI_Comm_size(mpi(), &size_), "start-up");

  std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "start-up");
  host_name_.assign(name.data(), length);

  allows_threads_ = std::ranges::min(all_gather(threading)) == MPI_THREAD_MULTIPLE;
  const std::vector<int> hosts = all_gather(first_rank_of_host(mpi(), rank_, policy));
  for (int rank = 0; rank < size_; ++rank) {
    if (hosts[rank] == hosts[rank_]) host_ranks_.push_back(rank);
  }
  if (allows_threads_ && size_ > 1)
    roll_call_ = std::make_unique<RollCall>(mpi(), policy, timeout_);
}

MpiWorld::~MpiWorld() = default;

void MpiWorld::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(mpi(), &request), "a barrier");
  await(*this, {&request, 1}, "a barrier");
}

void MpiWorld::send(int to, const void* data, Index bytes) const {
  for (Index sent = 0; sent < bytes; sent += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - sent));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Issend(static_cast<const char*>(data) + sent, count, MPI_BYTE, to, 0, mpi(), &request),
        "a send");
    await(*this, {&request, 1}, "a send", to);
  }
}

void MpiWorld::receive(int from, void* data, Index bytes) const {
  for (Index received = 0; received < bytes; received += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - received));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Irecv(static_cast<char*>(data) + received, count, MPI_BYTE, from, 0, mpi(), &request),
        "a receive");
    await(*this, {&request, 1}, "a receive", from);
  }
}

void MpiWorld::trade(std::span<const Message> outgoing, std::span<const Message> incoming,
                     const char* operation) const {
  std::vector<MPI_Request> requests;
  requests.reserve(outgoing.size() + incoming.size());
  for (const auto& [peer, data, bytes] : incoming) {
    check_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, 0, mpi(),
                        &requests.emplace_back()),
              operation);
  }
  for (const auto& [peer, data, bytes] : outgoing) {
    check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, 0, mpi(),
                        &requests.emplace_back()),
              operation);
  }
  await(*this, requests, operation);
}

std::string MpiWorld::broadcast(std::string text) const {
  Index length = std::ssize(text);
  broadcast(&length, sizeof length);
  text.resize(length);
  broadcast(text.data(), length);
  return text;
}

void MpiWorld::broadcast(void* data, Index bytes) const {
  for (Index done = 0; done < bytes; done += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - done));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibcast(static_cast<char*>(data) + done, count, MPI_BYTE, 0, mpi(), &request),
              "a broadcast of host data");
    await(*this, {&request, 1}, "a broadcast of host data");
  }
}

void MpiWorld::all_gather_bytes(const void* mine, void* all, Index bytes) const {
  require(bytes <= kLongestMessage, "cannot all-gather {} bytes of host data", bytes);
  const auto count = static_cast<int>(bytes);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, mpi(), &request),
            "an exchange of host data");
  await(*this, {&request, 1}, "an exchange of host data");
}

std::vector<std::string> MpiWorld::all_gather(const std::string& text) const {
  const std::vector<std::size_t> lengths = all_gather(text.size());
  const std::size_t longest = std::ranges::max(lengths);
  std::string padded = text;
  padded.resize(longest);
  std::string joined(longest * size_, '\0');
  all_gather_bytes(padded.data(), joined.data(), std::ssize(padded));

  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank)
    texts[rank] = joined.substr(rank * longest, lengths[rank]);
  return texts;
}

void MpiWorld::require_agreement(const std::vector<std::string>& facts) const {
  std::string own;
  for (const std::string& fact : facts) own += fact + '\0';
  const std::string roots = broadcast(own);
  together([&] {
    if (own == roots) return;
    const std::string_view same(own.begin(), std::ranges::mismatch(own, roots).in1);
    const std::size_t start = same.rfind('\0') + 1;
    const auto fact_in = [start](const std::string& text) {
      return start < text.size() ? &text[start] : "nothing more";
    };
    reject<MismatchError>("the ranks disagree: rank 0 has {}, and another has {}", fact_in(roots),
                          fact_in(own));
  });
}

void MpiWorld::share_failure_of(const std::function<void()>& work) const {
  constexpr int kDone = -1;
  int outcome = kDone;
  std::string message;
  try {
    work();
  } catch (const std::exception& error) {
    outcome = kind_of(error);
    message =
        dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
  }

  const std::vector<int> outcomes = all_gather(outcome);
  const auto first = std::ranges::find_if(outcomes, [](int kind) { return kind != kDone; });
  if (first == outcomes.end()) return;
  const Index rank = first - outcomes.begin();
  message = all_gather(message)[rank];
  if (rank != 0) message += fmt::format(" (on rank {})", rank);
  throw_kind(*first, message, Reach::all_ranks);
}

}  // namespace lockstep
