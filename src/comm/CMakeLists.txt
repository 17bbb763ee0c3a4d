add_library(lockstep_comm STATIC
  activity.cpp
  communicator.cpp
  deadline.cpp
  gpu_placement.cpp
  host_communicator.cpp
  message_exchange.cpp
  mpi.cpp
  mpi_world.cpp
  placement.cpp
  roll_call.cpp
  shared_barrier.cpp
  shared_window.cpp
  watchdog.cpp)
target_link_libraries(lockstep_comm PUBLIC lockstep_core MPI::MPI_CXX PRIVATE lockstep_kernels)
