#include "comm/mpi/mpi.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <memory>

#include "core/error.hpp"

namespace lockstep {
namespace {

/// False if it was running already.
bool start_mpi(const StallPolicy& policy) {
  int started = 0;
  check_mpi(MPI_Initialized(&started), "start-up");
  if (started != 0) return false;

  // NOLINTBEGIN(concurrency-mt-unsafe)
  // Without this, Open MPI 4 starts a daemon for a lone process, and fails where ssh is missing.
  setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
  // All lone processes of a user would share one session folder, which each removes as it ends,
  // under any other that is starting. They have no use for it.
  constexpr const char* kMakeFolders = "OMPI_MCA_orte_create_session_dirs";
  const bool spares_folders = std::ranges::none_of(
      std::array{"PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", kMakeFolders}, std::getenv);
  if (spares_folders) setenv(kMakeFolders, "0", 0);
  const Watchdog watchdog(policy, "MPI's start-up");
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "start-up");
  if (spares_folders) unsetenv(kMakeFolders);  // An mpirun that this process starts needs them.
  // NOLINTEND(concurrency-mt-unsafe)
  return true;
}

void end_mpi(const StallPolicy& policy) {
  if (mpi_is_finalized()) return;
  const Watchdog watchdog(policy, "MPI's shutdown");
  MPI_Finalize();
}

}  // namespace

bool mpi_is_finalized() {
  int finalized = 0;
  return MPI_Finalized(&finalized) != MPI_SUCCESS || finalized != 0;
}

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

std::string mpi_host_name() {
  std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
  int length = 0;
  check_mpi(MPI_Get_processor_name(name.data(), &length), "start-up");
  return name.data();
}

StallPolicy with_mpi_abort(StallPolicy policy) {
  int threading = MPI_THREAD_SINGLE;
  check_mpi(MPI_Query_thread(&threading), "start-up");
  if (policy.on_stall || threading != MPI_THREAD_MULTIPLE) return policy;
  policy.on_stall = [](const std::string& /*cause*/) {
    if (!mpi_is_finalized()) MPI_Abort(MPI_COMM_WORLD, 1);
    std::_Exit(1);
  };
  return policy;
}

MpiSession::MpiSession(const StallPolicy& policy)
    : policy_(policy), started_here_(start_mpi(policy)) {}

MpiSession::~MpiSession() {
  // After an error, the other ranks may never come.
  if (started_here_ && std::uncaught_exceptions() == 0) end_mpi(policy_);
}

void start_mpi_until_exit(const StallPolicy& policy) {
  require<UsageError>(!mpi_is_finalized(), "MPI has been finalized, and cannot start again");
  if (!start_mpi(policy)) return;
  // MPI_Finalize waits for the other ranks. A rank that fails leaves without it, which ends the
  // job. A forked child inherits this handler, and is no rank.
  struct Starter {
    StallPolicy policy;
    pid_t process;
  };
  const auto finalize = [](int status, void* kept) {
    const std::unique_ptr<const Starter> starter(static_cast<const Starter*>(kept));
    if (status == 0 && starter->process == getpid()) end_mpi(starter->policy);
  };
  if (on_exit(finalize, new Starter{policy, getpid()}) != 0)
    throw Error("cannot arrange for MPI to be finalized");
}

MpiComm::MpiComm(MPI_Comm parent, const StallPolicy& policy) {
  require(parent != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
  int joins_two_groups = 0;
  check_mpi(MPI_Comm_test_inter(parent, &joins_two_groups), "start-up");
  require(joins_two_groups == 0, "the communicator is an intercommunicator; merge it first");
  const Watchdog watchdog(policy, "duplicating a communicator");
  check_mpi(MPI_Comm_dup(parent, &comm_), "duplicating a communicator");
  check_mpi(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "setting an error handler");
}

MpiComm::~MpiComm() {
  if (comm_ != MPI_COMM_NULL && !mpi_is_finalized()) MPI_Comm_free(&comm_);
}

// A split inherits the error handler.

MpiComm MpiComm::split(int color, const StallPolicy& policy) const {
  const Watchdog watchdog(policy, "splitting a communicator");
  MpiComm part;
  check_mpi(MPI_Comm_split(comm_, color, rank(), &part.comm_), "splitting a communicator");
  return part;
}

MpiComm MpiComm::split_by_host() const {
  MpiComm host;
  check_mpi(MPI_Comm_split_type(comm_, MPI_COMM_TYPE_SHARED, rank(), MPI_INFO_NULL, &host.comm_),
            "finding the hosts");
  return host;
}

int MpiComm::rank() const {
  int rank = 0;
  check_mpi(MPI_Comm_rank(comm_, &rank), "start-up");
  return rank;
}

int MpiComm::size() const {
  int size = 0;
  check_mpi(MPI_Comm_size(comm_, &size), "start-up");
  return size;
}

}  // namespace lockstep
