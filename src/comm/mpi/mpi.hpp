#pragma once

#include <mpi.h>

#include <string>
#include <string_view>

#include "comm/watchdog.hpp"
#include "core/index.hpp"

namespace lockstep {

/// Throws, naming `operation`, unless `status` is success.
void check_mpi(int status, std::string_view operation);

/// "Open MPI v4.1.4"
std::string mpi_library();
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

/// A private duplicate of a communicator: its messages meet no others, and its errors return.
class MpiComm {
 public:
  MpiComm(MPI_Comm parent, const StallPolicy& policy);
  MpiComm(const MpiComm&) = delete;
  MpiComm& operator=(const MpiComm&) = delete;
  ~MpiComm();

  MPI_Comm get() const { return comm_; }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
};

/// MPI counts are `int`, so anything longer than this goes in several messages.
inline constexpr Index kLongestMessage = Index{1} << 30;

}  // namespace lockstep
