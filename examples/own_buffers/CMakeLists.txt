# A project of its own. Give it -DCMAKE_PREFIX_PATH=WHERE_LOCKSTEP_IS or -DLOCKSTEP_GIT_URL=URL.
cmake_minimum_required(VERSION 3.22)
project(own_buffers LANGUAGES CXX)

if(LOCKSTEP_GIT_URL)
  set(LOCKSTEP_GIT_TAG origin/HEAD CACHE STRING "The commit, tag or branch to fetch")
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY "${LOCKSTEP_GIT_URL}" GIT_TAG "${LOCKSTEP_GIT_TAG}")
  FetchContent_MakeAvailable(lockstep)
elseif(NOT TARGET lockstep::lockstep)
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(own_buffers main.cpp)
target_link_libraries(own_buffers PRIVATE lockstep::lockstep)
