add_library(lockstep_comm STATIC
  communicator.cpp
  gpu_placement.cpp
  host_communicator.cpp
  message_exchange.cpp
  mpi.cpp
  placement.cpp
  shared_barrier.cpp
  shared_window.cpp
  mpi_world.cpp)
target_link_libraries(lockstep_comm PUBLIC lockstep_core MPI::MPI_CXX PRIVATE lockstep_kernels)
