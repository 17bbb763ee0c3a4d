cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 DESCRIPTION "Data-parallel training on MPI and NCCL" LANGUAGES C CXX)

option(LOCKSTEP_BUILD_TESTS "Build the tests, if GoogleTest is installed" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_INSTALL "Have rules to install and to package" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

option(LOCKSTEP_FUZZ "Build the libFuzzer targets, which need Clang" OFF)

include(GNUInstallDirs)
include(cmake/BuildSettings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(src)

if(LOCKSTEP_INSTALL)
  include(cmake/Install.cmake)
endif()

if(LOCKSTEP_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()

if(LOCKSTEP_BUILD_TESTS)
  find_package(GTest)
  if(GTest_FOUND)
    enable_testing()
    add_subdirectory(tests)
    add_subdirectory(bench)
  endif()
endif()
if(LOCKSTEP_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
