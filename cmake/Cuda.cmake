# Finds the CUDA toolkit, NCCL and cuDNN, each of which is optional. The build needs only the headers
# of cuBLASLt, NCCL and cuDNN: the program loads those libraries when it first uses a GPU.

set(LOCKSTEP_CUDA AUTO CACHE STRING "AUTO uses what is found, ON demands CUDA, NCCL and cuDNN, OFF uses none")
set_property(CACHE LOCKSTEP_CUDA PROPERTY STRINGS AUTO ON OFF)
set(LOCKSTEP_HAS_CUDA OFF)
if(NOT LOCKSTEP_CUDA)
  return()
endif()

# `level` is that of the message under AUTO.
function(lockstep_do_without level what)
  if(LOCKSTEP_CUDA STREQUAL "AUTO")
    message(${level} "Building without ${what}")
  else()
    message(FATAL_ERROR "LOCKSTEP_CUDA is ON, and the build lacks ${what}")
  endif()
endfunction()

find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  lockstep_do_without(STATUS "a CUDA toolkit of version 12 or later")
  return()
endif()

# NVIDIA's wheels, which PyTorch brings along, hold the libraries too.
set(python_packages "")
if(SKBUILD)
  set(LOCKSTEP_PYTHON "${Python_EXECUTABLE}")
endif()
find_program(LOCKSTEP_PYTHON NAMES python3)
if(LOCKSTEP_PYTHON)
  execute_process(COMMAND "${LOCKSTEP_PYTHON}" -c "import sysconfig; print(sysconfig.get_path('platlib'))"
    OUTPUT_VARIABLE python_packages OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

# Sets NAME_INCLUDE_DIR and NAME_LIBRARY_DIR, the latter only if both are found.
function(lockstep_find_nvidia_library name header soname)
  string(TOLOWER ${name} lower)
  # From CUDA 13 on, the toolkit's own wheels share one folder.
  set(wheels "${python_packages}/nvidia/${lower}" "${python_packages}/nvidia/cu${CUDAToolkit_VERSION_MAJOR}")
  find_path(${name}_INCLUDE_DIR ${header} HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${wheels} PATH_SUFFIXES include)
  find_library(${name}_LIBRARY ${soname} HINTS "${LOCKSTEP_CUDA_LIBRARY_DIR}" PATHS ${wheels} PATH_SUFFIXES lib)
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    cmake_path(GET ${name}_LIBRARY PARENT_PATH folder)
    set(${name}_LIBRARY_DIR "${folder}" PARENT_SCOPE)
  endif()
endfunction()

# Searched last: it may be /usr/include, whose C library is not that of conda's compiler.
function(lockstep_use_headers target scope folder)
  target_compile_options(${target} ${scope} "SHELL:-idirafter \"${folder}\"")
endfunction()

# CUDAToolkit_LIBRARY_DIR can be a folder that holds only a link to the runtime.
file(REAL_PATH "${CUDA_CUDART}" cudart)
cmake_path(GET cudart PARENT_PATH LOCKSTEP_CUDA_LIBRARY_DIR)

lockstep_find_nvidia_library(CUBLAS cublasLt.h libcublasLt.so.${CUDAToolkit_VERSION_MAJOR})
if(NOT CUBLAS_LIBRARY_DIR)
  lockstep_do_without(NOTICE "cuBLAS in the toolkit or in Python's packages, and so without CUDA")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

# A toolkit may be partial, or refuse the host's compiler, which should not stop a build for the CPU.
if(NOT LOCKSTEP_NVCC_WORKS)
  file(WRITE "${PROJECT_BINARY_DIR}/CMakeFiles/probe.cu"
    "#include <nvtx3/nvToolsExt.h>\n#include <cmath>\n")
  set(host_compiler "")
  if(DEFINED ENV{CUDAHOSTCXX})
    set(host_compiler "-ccbin=$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    set(host_compiler "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" ${host_compiler} -std=c++20 -c probe.cu
    WORKING_DIRECTORY "${PROJECT_BINARY_DIR}/CMakeFiles"
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(NOT status EQUAL 0)
    lockstep_do_without(NOTICE
      "a working nvcc, for which CUDAHOSTCXX can name another compiler:\n${complaint}")
    return()
  endif()
  set(LOCKSTEP_NVCC_WORKS ON CACHE INTERNAL "")
endif()

enable_language(CUDA)
set(LOCKSTEP_HAS_CUDA ON)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
if(LOCKSTEP_CCACHE AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${LOCKSTEP_CCACHE}")
endif()

lockstep_find_nvidia_library(NCCL nccl.h libnccl.so.2)
if(NOT NCCL_LIBRARY_DIR)
  lockstep_do_without(NOTICE "NCCL, which more than one GPU needs")
endif()

lockstep_find_nvidia_library(CUDNN cudnn.h libcudnn.so.9)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h
  HINTS "${PROJECT_SOURCE_DIR}/build/cudnn-frontend/include" PATHS "${python_packages}/include")
if(NOT CUDNN_LIBRARY_DIR OR NOT CUDNN_FRONTEND_INCLUDE_DIR)
  lockstep_do_without(NOTICE "cuDNN 9 or its frontend, which fused attention needs")
endif()
