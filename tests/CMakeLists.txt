add_library(lockstep_test_support STATIC support/files.cpp support/values.cpp)
target_include_directories(lockstep_test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(lockstep_test_support
  PRIVATE LOCKSTEP_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(lockstep_test_support PUBLIC lockstep_train GTest::gmock)
# Tests spend more time being compiled than being run.
target_compile_options(lockstep_test_support PUBLIC $<$<CONFIG:Release>:-O1>)

# Tests stay on this host, whatever its core count and whoever runs them.
set(test_environment
  OMPI_ALLOW_RUN_AS_ROOT=1
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_pml=ob1
  OMPI_MCA_btl=self,vader
  OMPI_MCA_btl_vader_single_copy_mechanism=none
  OMPI_MCA_oob_tcp_if_include=lo
  OMPI_MCA_mpi_yield_when_idle=1
  OMP_WAIT_POLICY=passive)

function(lockstep_add_test name label)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES
    LABELS ${label} ENVIRONMENT "${test_environment}" TIMEOUT 600)
endfunction()

add_executable(unit_tests
  unit/core_test.cpp
  unit/io_test.cpp
  unit/layers_test.cpp
  unit/layout_test.cpp
  unit/model_kernels_test.cpp
  unit/model_source_test.cpp
  unit/optimizer_kernels_test.cpp
  unit/placement_test.cpp
  unit/schedule_test.cpp)
target_link_libraries(unit_tests PRIVATE lockstep_test_support hwy::hwy GTest::gtest_main)
lockstep_add_test(unit unit unit_tests)

add_executable(rank_tests
  ranks/communicator_test.cpp
  ranks/main.cpp
  ranks/overlap_test.cpp
  ranks/reference_check_test.cpp
  ranks/rig.cpp
  ranks/step_test.cpp
  ranks/trainer_test.cpp)
target_link_libraries(rank_tests PRIVATE lockstep_test_support)
foreach(ranks 1 2 3 4 5 8)
  lockstep_add_test(ranks_${ranks} ranks
    "${MPIEXEC_EXECUTABLE}" --oversubscribe --bind-to none -np ${ranks} $<TARGET_FILE:rank_tests>)
  # Open MPI leaks from plug-ins that it has unloaded by then, which no suppression can name.
  set_property(TEST ranks_${ranks} APPEND PROPERTY ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
endforeach()

add_executable(program_tests
  program/bad_input_test.cpp
  program/commands_test.cpp
  program/program.cpp)
add_dependencies(program_tests lockstep_cli)
target_compile_definitions(program_tests PRIVATE
  LOCKSTEP_PROGRAM="$<TARGET_FILE:lockstep_cli>" LOCKSTEP_MPIRUN="${MPIEXEC_EXECUTABLE}")
target_link_libraries(program_tests PRIVATE lockstep_test_support GTest::gtest_main)
lockstep_add_test(program program program_tests)
