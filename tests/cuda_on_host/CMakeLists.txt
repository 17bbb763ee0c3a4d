# These take the place of lockstep_cuda in a program. The host code's objects are the product's own.
add_library(lockstep_emulation OBJECT
  cublas_lt.cpp
  fused_attention.cpp
  memory.cpp
  nccl.cpp
  race_detector.cpp
  radix_sort.cpp
  runtime.cpp
  streams.cpp
  threads.cpp)
target_include_directories(lockstep_emulation PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(lockstep_emulation PUBLIC lockstep_cuda_host Boost::context)
target_compile_options(lockstep_emulation PRIVATE ${LOCKSTEP_SANITIZER_OPTIONS})
# The sanitizers are after the kernels' faults, and these two take most of the time.
set_source_files_properties(cublas_lt.cpp threads.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "-O2;-fno-sanitize=undefined")

# lockstep_add_emulation(NAME [OPTIONS FOR THE KERNELS...])
function(lockstep_add_emulation name)
  add_library(${name}_kernels OBJECT EXCLUDE_FROM_ALL kernels.cpp)
  set_target_properties(${name}_kernels PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(${name}_kernels PUBLIC lockstep_emulation)
  # CUDA source moves floats as uint4, and has pragmas of its own.
  target_compile_options(${name}_kernels PRIVATE ${ARGN} -fno-strict-aliasing -Wno-unknown-pragmas -O1)

  add_library(${name} INTERFACE)
  target_link_libraries(${name} INTERFACE $<TARGET_OBJECTS:lockstep_cuda_host>
    $<TARGET_OBJECTS:lockstep_emulation> $<TARGET_OBJECTS:${name}_kernels> ${name}_kernels)
  # The product looks for cuBLASLt and NCCL in the program itself before it loads them.
  target_link_options(${name} INTERFACE -rdynamic)
endfunction()

lockstep_add_emulation(lockstep_cuda_on_host ${LOCKSTEP_SANITIZER_OPTIONS})
# Its kernels report each access to memory: to ThreadSanitizer, or to a program that counts them.
lockstep_add_emulation(lockstep_cuda_on_host_traced -fsanitize=thread -g1)
