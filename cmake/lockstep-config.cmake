include(CMakeFindDependencyMacro)

if(NOT TARGET MPI::MPI_CXX)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_dependency(MPI 3.1 COMPONENTS CXX)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/lockstep-targets.cmake")
