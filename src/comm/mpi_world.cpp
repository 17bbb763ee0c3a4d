#include "comm/mpi_world.hpp"

#include <algorithm>
#include <array>
#include <new>

#include "core/error.hpp"

namespace lockstep {
namespace {

/// The lowest rank of `comm` that can share memory with this one.
int first_rank_of_host(MPI_Comm comm, int rank) {
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host),
            "finding the hosts");
  const int status = MPI_Bcast(&rank, 1, MPI_INT, 0, host);
  check_mpi(MPI_Comm_free(&host), "finding the hosts");
  check_mpi(status, "finding the hosts");
  return rank;
}

}  // namespace

MpiWorld::MpiWorld(MPI_Comm comm, double timeout) : comm_(comm), timeout_(timeout) {
  int threading = 0;
  check_mpi(MPI_Query_thread(&threading), "start-up");
  check_mpi(MPI_Comm_rank(mpi(), &rank_), "start-up");
  check_mpi(MPI_Comm_size(mpi(), &size_), "start-up");

  std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "start-up");
  host_name_.assign(name.data(), length);

  allows_threads_ = std::ranges::min(all_gather(threading)) == MPI_THREAD_MULTIPLE;
  const std::vector<int> hosts = all_gather(first_rank_of_host(mpi(), rank_));
  for (int rank = 0; rank < size_; ++rank) {
    if (hosts[rank] == hosts[rank_]) host_ranks_.push_back(rank);
  }
}

void MpiWorld::finish(MPI_Request& request, std::string_view operation) const {
  await({&request, 1}, timeout_, operation);
}

void MpiWorld::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(mpi(), &request), "a barrier");
  finish(request, "a barrier");
}

void MpiWorld::send(int to, const void* data, Index bytes) const {
  for (Index sent = 0; sent < bytes; sent += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - sent));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Issend(static_cast<const char*>(data) + sent, count, MPI_BYTE, to, 0, mpi(), &request),
        "a send");
    finish(request, "a send");
  }
}

void MpiWorld::receive(int from, void* data, Index bytes) const {
  for (Index received = 0; received < bytes; received += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - received));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Irecv(static_cast<char*>(data) + received, count, MPI_BYTE, from, 0, mpi(), &request),
        "a receive");
    finish(request, "a receive");
  }
}

void MpiWorld::broadcast(void* data, Index bytes) const {
  for (Index done = 0; done < bytes; done += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - done));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibcast(static_cast<char*>(data) + done, count, MPI_BYTE, 0, mpi(), &request),
              "a broadcast of host data");
    finish(request, "a broadcast of host data");
  }
}

void MpiWorld::all_gather_bytes(const void* mine, void* all, Index bytes) const {
  require(bytes <= kLongestMessage, "cannot all-gather {} bytes of host data", bytes);
  const auto count = static_cast<int>(bytes);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, mpi(), &request),
            "an exchange of host data");
  finish(request, "an exchange of host data");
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
  std::string roots = own;
  Index length = std::ssize(roots);
  broadcast(&length, sizeof length);
  roots.resize(length);
  broadcast(roots.data(), length);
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
