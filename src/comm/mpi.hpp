#pragma once

#include <mpi.h>

#include <span>
#include <string>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

/// Throws, naming `operation`, unless `status` is success.
void check_mpi(int status, std::string_view operation);

/// "Open MPI v4.1.4"
std::string mpi_library();

/// Starts MPI unless the program already has, and ends it only in that case.
class MpiSession {
 public:
  MpiSession();
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;
  ~MpiSession();

 private:
  bool started_here_;
};

/// The same, for the rest of the process.
void start_mpi_until_exit();

/// A private duplicate of a communicator: its messages meet no others, and its errors return.
class MpiComm {
 public:
  explicit MpiComm(MPI_Comm parent);
  MpiComm(const MpiComm&) = delete;
  MpiComm& operator=(const MpiComm&) = delete;
  ~MpiComm();

  MPI_Comm get() const { return comm_; }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
};

/// MPI counts are `int`, so anything longer than this goes in several messages.
inline constexpr Index kLongestMessage = Index{1} << 30;

/// Drives the requests to their end without hogging a core, or throws after `timeout` seconds.
void await(std::span<MPI_Request> requests, double timeout, std::string_view operation);

[[noreturn]] void throw_timeout(double timeout, std::string_view late, std::string_view operation);

}  // namespace lockstep
