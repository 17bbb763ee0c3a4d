#include "comm/world.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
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

enum class Outcome : std::uint8_t { done, bad_input, failed };

}  // namespace

World::World(MPI_Comm comm, double timeout) : comm_(comm), timeout_(timeout) {
  int threading = 0;
  check_mpi(MPI_Query_thread(&threading), "start-up");
  require(threading == MPI_THREAD_MULTIPLE,
          "MPI must be started with MPI_THREAD_MULTIPLE, since reduction has a thread of its own");
  check_mpi(MPI_Comm_rank(mpi(), &rank_), "start-up");
  check_mpi(MPI_Comm_size(mpi(), &size_), "start-up");

  std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "start-up");
  host_name_.assign(name.data(), length);

  const std::vector<int> hosts = all_gather(first_rank_of_host(mpi(), rank_));
  for (int rank = 0; rank < size_; ++rank) {
    if (hosts[rank] == hosts[rank_]) host_ranks_.push_back(rank);
  }
}

void World::finish(MPI_Request& request, std::string_view operation) const {
  await({&request, 1}, timeout_, operation);
}

void World::barrier() const {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(mpi(), &request), "a barrier");
  finish(request, "a barrier");
}

void World::send(int to, const void* data, Index bytes) const {
  for (Index sent = 0; sent < bytes; sent += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - sent));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Issend(static_cast<const char*>(data) + sent, count, MPI_BYTE, to, 0, mpi(), &request),
        "a send");
    finish(request, "a send");
  }
}

void World::receive(int from, void* data, Index bytes) const {
  for (Index received = 0; received < bytes; received += kLongestMessage) {
    const auto count = static_cast<int>(std::min(kLongestMessage, bytes - received));
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(
        MPI_Irecv(static_cast<char*>(data) + received, count, MPI_BYTE, from, 0, mpi(), &request),
        "a receive");
    finish(request, "a receive");
  }
}

void World::all_gather_bytes(const void* mine, void* all, Index bytes) const {
  require(bytes <= kLongestMessage, "cannot all-gather {} bytes of host data", bytes);
  const auto count = static_cast<int>(bytes);
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Iallgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, mpi(), &request),
            "an exchange of host data");
  finish(request, "an exchange of host data");
}

std::vector<std::string> World::all_gather(const std::string& text) const {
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

void World::share_failure_of(const std::function<void()>& work) const {
  Outcome outcome = Outcome::done;
  std::string message;
  try {
    work();
  } catch (const InputError& error) {
    outcome = Outcome::bad_input;
    message = error.what();
  } catch (const std::bad_alloc&) {
    outcome = Outcome::failed;
    message = "out of memory";
  } catch (const std::exception& error) {
    outcome = Outcome::failed;
    message = error.what();
  }

  const std::vector<Outcome> outcomes = all_gather(outcome);
  const auto first = std::ranges::find_if(outcomes, [](Outcome o) { return o != Outcome::done; });
  if (first == outcomes.end()) return;
  const Index rank = first - outcomes.begin();
  message = all_gather(message)[rank];
  if (rank != 0) message += fmt::format(" (on rank {})", rank);
  if (*first == Outcome::bad_input) throw InputError(message, Reach::all_ranks);
  throw Error(message, Reach::all_ranks);
}

}  // namespace lockstep
