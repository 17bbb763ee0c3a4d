if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  find_program(LOCKSTEP_CCACHE ccache)
  if(LOCKSTEP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER "${LOCKSTEP_CCACHE}")
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  # A project that names no build type does not want unoptimized kernels.
  add_compile_options(-O3)
  add_compile_definitions(NDEBUG)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Compiling a folder's files as one halves the time of a first build.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

function(lockstep_add_cxx_options)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${ARGN}>")
endfunction()

lockstep_add_cxx_options(-Wall -Wextra -Wpedantic -Wshadow -fno-semantic-interposition)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  lockstep_add_cxx_options(-Wno-subobject-linkage)  # It takes every included file for a header.
endif()
# Where the compiler fuses a multiply and an add by itself, two copies of one loop can round apart.
lockstep_add_cxx_options(-ffp-contract=off)

set(LOCKSTEP_SANITIZER_OPTIONS "")
if(LOCKSTEP_SANITIZE)
  set(options -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
              -D_GLIBCXX_ASSERTIONS)
  list(TRANSFORM options REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:\\0>" OUTPUT_VARIABLE LOCKSTEP_SANITIZER_OPTIONS)
  add_compile_options(${LOCKSTEP_SANITIZER_OPTIONS})
  add_link_options(-fsanitize=address,undefined)
endif()
if(LOCKSTEP_FUZZ)
  lockstep_add_cxx_options(-fsanitize=fuzzer-no-link)
endif()

# Takes DIRECTORY or TARGET NAME, which then compiles as in a release build, and comes out of ccache.
function(lockstep_leave_unsanitized)
  get_property(options ${ARGN} PROPERTY COMPILE_OPTIONS)
  list(REMOVE_ITEM options "" ${LOCKSTEP_SANITIZER_OPTIONS})
  set_property(${ARGN} PROPERTY COMPILE_OPTIONS "${options}")
endfunction()

# For code that spends more time being compiled than being run.
function(lockstep_optimize_lightly target scope)
  target_compile_options(${target} ${scope} $<$<CONFIG:Release>:-O1>)
endfunction()
