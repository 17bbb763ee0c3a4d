add_library(lockstep_core STATIC
  cpu/cpu_device.cpp
  cpu/cpu_stream.cpp
  error.cpp
  hasher.cpp
  host.cpp
  param_access.cpp
  phase_clock.cpp
  random.cpp
  shape.cpp
  upload_ring.cpp)
target_include_directories(lockstep_core PUBLIC "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(lockstep_core PUBLIC fmt::fmt Threads::Threads PRIVATE lockstep_xxhash)
