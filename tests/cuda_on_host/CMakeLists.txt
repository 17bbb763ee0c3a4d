# Takes the place of lockstep_cuda in a program. The host code's objects are the product's own.
add_library(lockstep_emulation OBJECT
  cublas_lt.cpp
  fused_attention.cpp
  kernels.cpp
  memory.cpp
  nccl.cpp
  runtime.cpp
  streams.cpp
  threads.cpp)
target_include_directories(lockstep_emulation PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(lockstep_emulation PUBLIC lockstep_cuda_host Boost::context)
target_compile_options(lockstep_emulation PRIVATE ${LOCKSTEP_SANITIZER_OPTIONS})
# CUDA source moves floats as uint4, and has pragmas of its own.
set_source_files_properties(kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-fno-strict-aliasing;-Wno-unknown-pragmas;-O1")
# The sanitizers are after the kernels' faults, and these two take most of the time.
set_source_files_properties(cublas_lt.cpp threads.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O2;-fno-sanitize=undefined")

add_library(lockstep_cuda_on_host INTERFACE)
target_link_libraries(lockstep_cuda_on_host INTERFACE
  $<TARGET_OBJECTS:lockstep_cuda_host> $<TARGET_OBJECTS:lockstep_emulation> lockstep_emulation)
# The product looks for cuBLASLt and NCCL in the program itself before it loads them.
target_link_options(lockstep_cuda_on_host INTERFACE -rdynamic)
