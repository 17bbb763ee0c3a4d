#pragma once

#include <mpi.h>

#include <string>
#include <string_view>
#include <utility>

#include "comm/watchdog.hpp"

namespace lockstep {

/// Throws, naming `operation`, unless `status` is success.
void check_mpi(int status, std::string_view operation);

/// "Open MPI v4.1.4"
std::string mpi_library();
std::string mpi_host_name();
bool mpi_is_finalized();

/// Starts MPI unless the program already has, and ends it only in that case.
class MpiSession {
 public:
  explicit MpiSession(const StallPolicy& policy = {});
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;
  ~MpiSession();

  /// For the wait at its end.
  void set_timeout(double seconds) { policy_.timeout = seconds; }

 private:
  StallPolicy policy_;
  bool started_here_;
};

/// The same, for the rest of the process.
void start_mpi_until_exit(const StallPolicy& policy);

/// Gives a policy without a handler one that calls MPI_Abort, where another thread may do that.
StallPolicy with_mpi_abort(StallPolicy policy);

/// A private communicator: its messages meet no others, and its errors return.
class MpiComm {
 public:
  /// A duplicate. Collective, as the splits are.
  MpiComm(MPI_Comm parent, const StallPolicy& policy);
  MpiComm(MpiComm&& other) noexcept : comm_(std::exchange(other.comm_, MPI_COMM_NULL)) {}
  MpiComm& operator=(MpiComm&&) = delete;
  ~MpiComm();

  MpiComm split(int color, const StallPolicy& policy) const;
  /// The ranks that can share memory with this one. It blocks, so the caller needs a Watchdog.
  MpiComm split_by_host() const;

  MPI_Comm get() const { return comm_; }
  int rank() const;
  int size() const;

 private:
  MpiComm() = default;

  MPI_Comm comm_ = MPI_COMM_NULL;
};

}  // namespace lockstep
