add_library(lockstep_kernels STATIC
  cpu/adamw.cpp
  cpu/analyse.cpp
  cpu/arithmetic.cpp
  cpu/attention.cpp
  cpu/cpu_backend.cpp
  cpu/embedding.cpp
  cpu/layer_norm.cpp
  cpu/losses.cpp
  cpu/matmul.cpp
  cpu/muon.cpp
  cpu/nonlinearity.cpp
  cpu/sums.cpp
  cpu/threads.cpp
  fast_paths.cpp)
# Highway includes each of these files again for every instruction set.
set_target_properties(lockstep_kernels PROPERTIES UNITY_BUILD OFF)
target_link_libraries(lockstep_kernels
  PUBLIC lockstep_core
  PRIVATE hwy::hwy OpenMP::OpenMP_CXX)
