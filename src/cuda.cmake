# The CUDA back end: core/cuda, kernels/cuda and comm/nccl, or the small files that say what is missing.

add_library(lockstep_no_cuda OBJECT EXCLUDE_FROM_ALL kernels/cuda/no_cuda.cpp comm/nccl/no_nccl.cpp)
target_link_libraries(lockstep_no_cuda PUBLIC lockstep_comm)
if(NOT LOCKSTEP_HAS_CUDA)
  add_library(lockstep_cuda ALIAS lockstep_no_cuda)
  return()
endif()

# The host code, which the tests also link against their emulation.
add_library(lockstep_cuda_host OBJECT
  kernels/cuda/cublas_lt.cpp
  kernels/cuda/cuda_backend.cpp
  core/cuda/cuda_device.cpp
  kernels/cuda/fast_path_probes.cpp
  kernels/cuda/matmul.cpp
  kernels/cuda/newton_schulz.cpp
  kernels/cuda/plain_attention.cpp
  core/cuda/shared_library.cpp)
target_include_directories(lockstep_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
lockstep_use_headers(lockstep_cuda_host PUBLIC "${CUBLAS_INCLUDE_DIR}")
target_compile_definitions(lockstep_cuda_host PUBLIC
  LOCKSTEP_CUDA_LIBRARY_DIR="${LOCKSTEP_CUDA_LIBRARY_DIR}" LOCKSTEP_CUBLAS_LIBRARY_DIR="${CUBLAS_LIBRARY_DIR}")
target_link_libraries(lockstep_cuda_host PUBLIC lockstep_comm lockstep_kernels ${CMAKE_DL_LIBS})
if(NCCL_LIBRARY_DIR)
  target_sources(lockstep_cuda_host PRIVATE
    comm/nccl/collective_order.cpp comm/nccl/nccl_communicator.cpp comm/nccl/nccl_session.cpp)
  lockstep_use_headers(lockstep_cuda_host PUBLIC "${NCCL_INCLUDE_DIR}")
  target_compile_definitions(lockstep_cuda_host PUBLIC LOCKSTEP_NCCL_LIBRARY_DIR="${NCCL_LIBRARY_DIR}")
else()
  target_sources(lockstep_cuda_host PRIVATE comm/nccl/no_nccl.cpp)
endif()

add_library(lockstep_cuda_kernels STATIC kernels/cuda/all.cu kernels/cuda/radix_sort.cu)
target_include_directories(lockstep_cuda_kernels PRIVATE "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/include")
# As on the CPU, a multiply and an add are fused only where the source says so.
target_compile_options(lockstep_cuda_kernels PRIVATE
  --fmad=false --expt-relaxed-constexpr --threads=0)
set_source_files_properties(kernels/cuda/all.cu PROPERTIES COMPILE_OPTIONS -Xptxas=-warn-spills)
set_target_properties(lockstep_cuda_kernels PROPERTIES UNITY_BUILD OFF)

add_library(lockstep_cuda_attention OBJECT)
target_link_libraries(lockstep_cuda_attention PRIVATE lockstep_cuda_host)
if(CUDNN_LIBRARY_DIR AND CUDNN_FRONTEND_INCLUDE_DIR)
  target_sources(lockstep_cuda_attention PRIVATE kernels/cuda/cudnn_attention.cpp)
  lockstep_use_headers(lockstep_cuda_attention PRIVATE "${CUDNN_INCLUDE_DIR}")
  lockstep_use_headers(lockstep_cuda_attention PRIVATE "${CUDNN_FRONTEND_INCLUDE_DIR}")
  target_compile_definitions(lockstep_cuda_attention PRIVATE LOCKSTEP_CUDNN_LIBRARY_DIR="${CUDNN_LIBRARY_DIR}")
  # It only plans and launches, and optimizing the frontend takes a minute.
  target_compile_options(lockstep_cuda_attention PRIVATE -O0)
else()
  target_sources(lockstep_cuda_attention PRIVATE kernels/cuda/no_cudnn.cpp)
endif()

add_library(lockstep_cuda INTERFACE)
target_link_libraries(lockstep_cuda INTERFACE
  $<TARGET_OBJECTS:lockstep_cuda_host> $<TARGET_OBJECTS:lockstep_cuda_attention>
  lockstep_cuda_host lockstep_cuda_kernels CUDA::cudart_static)
add_dependencies(lockstep_cuda lockstep_cuda_attention)
