add_library(lockstep_comm STATIC
  activity.cpp
  background_work.cpp
  communicator.cpp
  deadline.cpp
  grouped_communicator.cpp
  host_communicator.cpp
  host_group.cpp
  job.cpp
  message_exchange.cpp
  mpi/mpi.cpp
  mpi/mpi_group.cpp
  mpi/roll_call.cpp
  shm/shared_barrier.cpp
  shm/shared_window.cpp
  tcp/connections.cpp
  tcp/listener.cpp
  tcp/socket.cpp
  tcp/tcp_group.cpp
  tcp/tcp_job.cpp
  watchdog.cpp)
target_link_libraries(lockstep_comm PUBLIC lockstep_core MPI::MPI_CXX PRIVATE lockstep_kernels)
