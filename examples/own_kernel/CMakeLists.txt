# A project of its own. Give it -DCMAKE_PREFIX_PATH=WHERE_LOCKSTEP_IS.
cmake_minimum_required(VERSION 3.22)
project(own_kernel LANGUAGES CXX CUDA)

# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)

if(NOT TARGET lockstep::lockstep)
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(own_kernel main.cu)
target_link_libraries(own_kernel PRIVATE lockstep::lockstep)
