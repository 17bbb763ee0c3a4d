#include "comm/mpi.hpp"

#include <array>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "core/error.hpp"
#include "core/stopwatch.hpp"

namespace lockstep {
namespace {

bool mpi_is_finalized() {
  int finalized = 0;
  return MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0;
}

/// False if it was running already.
bool start_mpi() {
  int started = 0;
  check_mpi(MPI_Initialized(&started), "start-up");
  if (started != 0) return false;

  // Without this, Open MPI 4 starts a daemon for a lone process, and fails where ssh is missing.
  setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);  // NOLINT(concurrency-mt-unsafe)
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "start-up");
  return true;
}

}  // namespace

void check_mpi(int status, std::string_view operation) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  const bool known = MPI_Error_string(status, text.data(), &length) == MPI_SUCCESS;
  throw Error(
      fmt::format("MPI failed in {}: {}", operation, known ? text.data() : "unknown error"));
}

std::string mpi_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  check_mpi(MPI_Get_library_version(text.data(), &length), "reading its version");
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

MpiSession::MpiSession() : started_here_(start_mpi()) {}

void start_mpi_until_exit() {
  require<UsageError>(!mpi_is_finalized(), "MPI has been finalized, and cannot start again");
  if (!start_mpi()) return;
  // MPI_Finalize waits for the other ranks. A rank that fails leaves without it, which ends the
  // job.
  const auto finalize = [](int status, void* /*nothing*/) {
    if (status == 0 && !mpi_is_finalized()) MPI_Finalize();
  };
  if (on_exit(finalize, nullptr) != 0) throw Error("cannot arrange for MPI to be finalized");
}

MpiSession::~MpiSession() {
  if (started_here_ && !mpi_is_finalized()) MPI_Finalize();
}

MpiComm::MpiComm(MPI_Comm parent) {
  require(parent != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
  int joins_two_groups = 0;
  check_mpi(MPI_Comm_test_inter(parent, &joins_two_groups), "start-up");
  require(joins_two_groups == 0, "the communicator is an intercommunicator; merge it first");
  check_mpi(MPI_Comm_dup(parent, &comm_), "duplicating a communicator");
  check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "setting an error handler");
}

MpiComm::~MpiComm() {
  if (!mpi_is_finalized()) MPI_Comm_free(&comm_);
}

void await(std::span<MPI_Request> requests, double timeout, std::string_view operation) {
  // MPI moves data only while it is polled. A wait this long is for a peer, not for data.
  constexpr double kEagerSeconds = 2e-3;
  for (const Stopwatch waited;;) {
    int done = 0;
    check_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        operation);
    if (done != 0) return;
    const double seconds = waited.seconds();
    if (seconds > timeout) throw_timeout(timeout, "the other ranks", operation);
    if (seconds < kEagerSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

void throw_timeout(double timeout, std::string_view late, std::string_view operation) {
  throw Error(
      fmt::format("gave up after {:g} s of waiting for {} in {}", timeout, late, operation));
}

}  // namespace lockstep
