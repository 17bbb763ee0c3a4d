lockstep_leave_unsanitized(DIRECTORY)

add_library(lockstep_test_support STATIC support/device.cpp support/files.cpp support/values.cpp)
target_include_directories(lockstep_test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(lockstep_test_support
  PRIVATE LOCKSTEP_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(lockstep_test_support PUBLIC lockstep_doctor lockstep_train GTest::gmock)
lockstep_optimize_lightly(lockstep_test_support PUBLIC)

find_package(Boost CONFIG QUIET COMPONENTS context)
set(LOCKSTEP_EMULATES_CUDA OFF)
if(LOCKSTEP_HAS_CUDA AND NCCL_LIBRARY_DIR AND Boost_FOUND)
  set(LOCKSTEP_EMULATES_CUDA ON)
endif()

# A build for the sanitizers has no use for a GPU, and so spares itself nvcc and cuDNN.
set(cuda_back_end lockstep_cuda)
if(LOCKSTEP_SANITIZE AND LOCKSTEP_EMULATES_CUDA)
  set(cuda_back_end lockstep_cuda_on_host)
endif()

# Tests stay on this host, whatever its core count and whoever runs them.
set(test_environment
  OMPI_ALLOW_RUN_AS_ROOT=1
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_pml=ob1
  OMPI_MCA_btl=self,vader
  OMPI_MCA_btl_vader_single_copy_mechanism=none
  OMPI_MCA_oob_tcp_if_include=lo
  OMPI_MCA_mpi_yield_when_idle=1
  OMPI_MCA_odls_base_sigkill_timeout=0
  OMP_WAIT_POLICY=passive)

# lockstep_set_environment(TEST [MORE...])
function(lockstep_set_environment name)
  # An mpirun that ends removes the common session folder, under any other that is starting.
  set(own_sessions "OMPI_MCA_orte_tmpdir_base=${PROJECT_BINARY_DIR}/mpi/${name}")
  set_property(TEST ${name} PROPERTY ENVIRONMENT ${test_environment} "${own_sessions}" ${ARGN})
endfunction()

# lockstep_add_test(NAME LABEL PROGRAM [RANKS COUNT] [ARGUMENTS ...] [ENVIRONMENT ...])
function(lockstep_add_test name label program)
  cmake_parse_arguments(PARSE_ARGV 3 test "" RANKS "ARGUMENTS;ENVIRONMENT")
  set(launcher "")
  if(test_RANKS)
    set(launcher "${MPIEXEC_EXECUTABLE}" --oversubscribe --bind-to none -np ${test_RANKS})
    # Open MPI leaks from plug-ins that it has unloaded by then, which no suppression can name.
    list(APPEND test_ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
  endif()
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:${program}> ${test_ARGUMENTS})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 600)
  lockstep_set_environment(${name} ${test_ENVIRONMENT})
endfunction()

add_executable(unit_tests
  fuzz/entry.cpp
  fuzz/kept_inputs_test.cpp
  fuzz/readers.cpp
  unit/core_test.cpp
  unit/io_test.cpp
  unit/layers_test.cpp
  unit/layout_test.cpp
  unit/manifest_test.cpp
  unit/micro_batch_test.cpp
  unit/model_source_test.cpp
  unit/packing_test.cpp
  unit/placement_test.cpp
  unit/schedule_test.cpp
  unit/token_files_test.cpp)
target_link_libraries(unit_tests PRIVATE lockstep_test_support ${cuda_back_end} GTest::gtest_main)
lockstep_add_test(unit unit unit_tests)

# These three suites run on the device that LOCKSTEP_TEST_DEVICE names.
add_library(kernel_suite OBJECT
  kernels/bf16_pairs_test.cpp
  kernels/main.cpp
  kernels/model_kernels_test.cpp
  kernels/muon_kernels_test.cpp
  kernels/optimizer_kernels_test.cpp)
target_link_libraries(kernel_suite PUBLIC lockstep_test_support hwy::hwy)
target_compile_definitions(kernel_suite PRIVATE $<$<BOOL:${LOCKSTEP_SANITIZE_LESS}>:LOCKSTEP_FEW_TARGETS>)
add_executable(kernel_tests)
target_link_libraries(kernel_tests PRIVATE kernel_suite ${cuda_back_end})
lockstep_add_test(kernels unit kernel_tests ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)

add_library(rank_support STATIC ranks/main.cpp ranks/rig.cpp)
target_link_libraries(rank_support PUBLIC lockstep_test_support)

add_library(allocation_counter STATIC ranks/allocation_counter.cpp)
target_include_directories(allocation_counter PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_options(allocation_counter PRIVATE ${LOCKSTEP_SANITIZER_OPTIONS})

add_library(rank_suite OBJECT
  ranks/communicator_test.cpp
  ranks/host_group_test.cpp
  ranks/muon_test.cpp
  ranks/overlap_test.cpp
  ranks/reference_check_test.cpp
  ranks/same_bits_test.cpp
  ranks/scale_test.cpp
  ranks/step_test.cpp
  ranks/tcp_test.cpp
  ranks/trainer_test.cpp
  ranks/update_rule_test.cpp)
target_link_libraries(rank_suite PUBLIC rank_support allocation_counter)
add_executable(rank_tests)
target_link_libraries(rank_tests PRIVATE rank_suite ${cuda_back_end})
foreach(ranks 1 2 3 4 5 8)
  lockstep_add_test(ranks_${ranks} ranks rank_tests RANKS ${ranks} ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)
endforeach()

lockstep_add_test(ranks_12_same_bits ranks rank_tests
  RANKS 12 ARGUMENTS --gtest_filter=*SameBits* ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)

add_library(api_suite OBJECT
  api/autograd_test.cpp
  api/buffers_test.cpp
  api/checkpoint_test.cpp
  api/errors_test.cpp
  api/layers_test.cpp
  api/llama_test.cpp
  api/muon_test.cpp
  api/options_test.cpp
  api/ordered_test.cpp
  api/pieces_test.cpp
  api/sharing_test.cpp
  api/stall_test.cpp
  api/support.cpp
  api/vigilance_test.cpp
  api/worlds_test.cpp
  api/zero_test.cpp)
target_include_directories(api_suite PRIVATE "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(api_suite PUBLIC rank_support lockstep_xxhash)
add_executable(api_tests)
target_link_libraries(api_tests PRIVATE api_suite ${cuda_back_end})
foreach(ranks 1 2 3)
  lockstep_add_test(api_${ranks} api api_tests RANKS ${ranks} ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)
endforeach()
lockstep_add_test(api_2_plain_mpi_init api api_tests
  RANKS 2 ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu LOCKSTEP_TEST_PLAIN_MPI_INIT=1)

lockstep_add_test(api_8_checkpoints api api_tests
  RANKS 8 ARGUMENTS --gtest_filter=*.R1* ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)

# Over TCP in place of MPI: the conformance suites, and all that uses a group in another way.
set(over_tcp "--gtest_filter=*Groups.*:HostGroup.*:*Conformance.*:Transport.*:Overlap.*:Muon.Pa*:*SameBits*-*S12*")
foreach(ranks 2 3 5)
  lockstep_add_test(tcp_ranks_${ranks} ranks rank_tests
    RANKS ${ranks} ARGUMENTS ${over_tcp} ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu LOCKSTEP_TEST_TCP=1)
endforeach()
lockstep_add_test(tcp_api_3 api api_tests RANKS 3 ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu LOCKSTEP_TEST_TCP=1)

# The step's, the check's and the checkpoint's tests again, at the later stages.
set(at_each_stage "--gtest_filter=Step.*:Muon.Pa*:*PlantedFault*:SampledCheck.*:*NoFalseAlarm*:PyTorchParity.*:Overlap.S18*:Overlap.ASteady*")
foreach(zero 2 3)
  set(at_stage LOCKSTEP_TEST_DEVICE=cpu LOCKSTEP_TEST_ZERO=${zero})
  foreach(ranks 1 2 3)
    lockstep_add_test(zero_${zero}_ranks_${ranks} zero rank_tests RANKS ${ranks} ARGUMENTS ${at_each_stage} ENVIRONMENT ${at_stage})
  endforeach()
  lockstep_add_test(zero_${zero}_ranks_7 zero rank_tests RANKS 7 ARGUMENTS --gtest_filter=PyTorchParity.With*:PyTorchParity.R13L* ENVIRONMENT ${at_stage})
  lockstep_add_test(zero_${zero}_groups zero rank_tests RANKS 4 ARGUMENTS --gtest_filter=*InGroups ENVIRONMENT ${at_stage})
  lockstep_add_test(zero_${zero}_checkpoints zero api_tests RANKS 3 ARGUMENTS --gtest_filter=Checkpoint.* ENVIRONMENT ${at_stage})
endforeach()
lockstep_add_test(zero_api_4 zero api_tests RANKS 4 ARGUMENTS --gtest_filter=Zero.* ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)

add_subdirectory(released)
add_subdirectory(usage)

add_executable(program_tests
  program/bad_input_test.cpp
  program/commands_test.cpp
  program/counts_test.cpp
  ../src/cli/counts.cpp
  program/data_test.cpp
  program/lost_rank_test.cpp
  program/pairs_test.cpp
  program/program.cpp
  program/real_models_test.cpp
  program/resume_test.cpp
  program/study_test.cpp
  program/sweep_test.cpp
  program/tuning_test.cpp
  program/unattended_test.cpp
  program/zero_test.cpp)
add_library(fault_injector MODULE program/fault_injector.cpp)
target_link_libraries(fault_injector PRIVATE ${CMAKE_DL_LIBS})
# As a machine without the toolkit builds it.
add_executable(lockstep_cpu_only)
target_link_libraries(lockstep_cpu_only PRIVATE lockstep_commands lockstep_no_cuda)
add_dependencies(program_tests lockstep_cli lockstep_cpu_only fault_injector)
target_compile_definitions(program_tests PRIVATE
  LOCKSTEP_FAULT_INJECTOR="$<TARGET_FILE:fault_injector>"
  LOCKSTEP_PROGRAM_CPU_ONLY="$<TARGET_FILE:lockstep_cpu_only>"
  LOCKSTEP_PROGRAM="$<TARGET_FILE:lockstep_cli>" LOCKSTEP_MPIRUN="${MPIEXEC_EXECUTABLE}")
target_link_libraries(program_tests PRIVATE lockstep_test_support ${cuda_back_end} GTest::gtest_main)
lockstep_add_test(program program program_tests
  ARGUMENTS --gtest_filter=-OnHost.*:Resume.*:LostRank.*:Unattended.* ENVIRONMENT CUDA_VISIBLE_DEVICES=)
lockstep_add_test(program_resume program program_tests
  ARGUMENTS --gtest_filter=Resume.* ENVIRONMENT CUDA_VISIBLE_DEVICES=)
lockstep_add_test(program_unattended program program_tests
  ARGUMENTS --gtest_filter=Unattended.* ENVIRONMENT CUDA_VISIBLE_DEVICES=)
lockstep_add_test(program_lost_rank program program_tests
  ARGUMENTS --gtest_filter=LostRank.* ENVIRONMENT CUDA_VISIBLE_DEVICES=)

foreach(zero 2 3)
  lockstep_add_test(zero_${zero}_program zero program_tests
    ARGUMENTS --gtest_filter=Resume.R*:Resume.From*:LostRank.R7*InA* ENVIRONMENT CUDA_VISIBLE_DEVICES= LOCKSTEP_TEST_ZERO=${zero})
endforeach()

find_package(Python3 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  foreach(subject released report tokenize)
    add_test(NAME ${subject} COMMAND Python3::Interpreter -B "${CMAKE_CURRENT_SOURCE_DIR}/python/test_${subject}.py")
    set_tests_properties(${subject} PROPERTIES LABELS program SKIP_RETURN_CODE 77 TIMEOUT 300
      ENVIRONMENT_MODIFICATION "PYTHONPATH=path_list_append:${PROJECT_SOURCE_DIR}/build/python")
    lockstep_set_environment(${subject} CUDA_VISIBLE_DEVICES= LOCKSTEP=$<TARGET_FILE:lockstep_cli>)
  endforeach()
endif()

add_test(NAME launch_soak
  COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/launch/on-two-hosts" "${PROJECT_SOURCE_DIR}/tools/soak" --faults 16 --steps 0)
foreach(script two-hosts slurm real-slurm supervision)
  add_test(NAME launch_${script} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/launch/${script}")
endforeach()
foreach(script two-hosts slurm real-slurm supervision soak)
  set_tests_properties(launch_${script} PROPERTIES LABELS launch SKIP_RETURN_CODE 77 TIMEOUT 300)
  lockstep_set_environment(launch_${script} CUDA_VISIBLE_DEVICES=
    LOCKSTEP=$<TARGET_FILE:lockstep_cli> FAULT_INJECTOR=$<TARGET_FILE:fault_injector>)
endforeach()

if(NOT LOCKSTEP_HAS_CUDA)
  return()
endif()
target_compile_definitions(lockstep_test_support PRIVATE LOCKSTEP_HAS_CUDA)
target_include_directories(lockstep_test_support SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_sources(kernel_suite PRIVATE kernels/cuda_test.cpp)
target_sources(rank_suite PRIVATE ranks/cuda_test.cpp)
target_sources(api_suite PRIVATE api/cuda_test.cpp)
if(NCCL_LIBRARY_DIR AND NOT LOCKSTEP_SANITIZE)
  target_sources(kernel_tests PRIVATE kernels/nvidia_libraries_test.cpp)
endif()

if(CUDNN_LIBRARY_DIR AND CUDNN_FRONTEND_INCLUDE_DIR AND NOT LOCKSTEP_SANITIZE)
  add_subdirectory(cudnn_plans)
endif()

if(NOT LOCKSTEP_EMULATES_CUDA)
  lockstep_do_without(STATUS "Boost.Context or NCCL, which the tests of CUDA on the host need")
  return()
endif()
add_subdirectory(cuda_on_host)

add_executable(kernel_tests_on_host kernels/on_host_test.cpp)
target_link_libraries(kernel_tests_on_host PRIVATE kernel_suite lockstep_cuda_on_host)
add_executable(rank_tests_on_host ranks/on_host_test.cpp)
target_link_libraries(rank_tests_on_host PRIVATE rank_suite lockstep_cuda_on_host)
add_executable(api_tests_on_host)
target_link_libraries(api_tests_on_host PRIVATE api_suite lockstep_cuda_on_host)

if(NOT LOCKSTEP_SANITIZE)
  add_executable(kernel_tests_for_races kernels/planted_races_test.cpp)
  target_link_libraries(kernel_tests_for_races PRIVATE kernel_suite lockstep_cuda_on_host_traced)
  target_compile_options(kernel_tests_for_races PRIVATE -fsanitize=thread -g1)
  target_link_options(kernel_tests_for_races PRIVATE -fsanitize=thread)
  foreach(scope threads blocks)
    lockstep_add_test(races_between_${scope} races kernel_tests_for_races
      ENVIRONMENT LOCKSTEP_TEST_DEVICE=cuda LOCKSTEP_RACES=${scope} TSAN_OPTIONS=halt_on_error=1)
  endforeach()
endif()

# The rank suite has up to three streams at work, and so three orders. Its longest tests, which
# use no stream that the others do not, run in one order at each rank count.
set(quick "--gtest_filter=-Step.S7Any*:Step.S10*:*RaisesNoFalseAlarm*:PyTorchParity.InSixteen*:PyTorchParity.R13*:PyTorchParity.WithIdle*:*OnlyTheVocabulary*")
set(gpus LOCKSTEP_TEST_DEVICE=cuda CUDA_VISIBLE_DEVICES=0,1,2,3)
foreach(order 0 1 2)
  set(emulated ${gpus} LOCKSTEP_STREAM_ORDER=${order})
  if(order LESS 2)
    lockstep_add_test(on_host_kernels_order_${order} cuda-on-host kernel_tests_on_host ENVIRONMENT ${emulated})
  endif()
  foreach(ranks 1 2 3 4)
    math(EXPR leaves_out "(${ranks} + ${order}) % 3")
    lockstep_add_test(on_host_ranks_${ranks}_order_${order} cuda-on-host rank_tests_on_host
      RANKS ${ranks} ARGUMENTS $<$<BOOL:${leaves_out}>:${quick}> ENVIRONMENT ${emulated})
  endforeach()
  math(EXPR ranks "${order} + 1")
  lockstep_add_test(on_host_api_${ranks} cuda-on-host api_tests_on_host RANKS ${ranks} ENVIRONMENT ${emulated})
endforeach()
foreach(zero 2 3)
  foreach(order 0 1)
    math(EXPR ranks "2 + ${order}")
    lockstep_add_test(on_host_zero_${zero}_order_${order} cuda-on-host rank_tests_on_host RANKS ${ranks}
      ARGUMENTS ${at_each_stage}-Step.S7Any*:Step.S10*:*NoFalseAlarm*:*InSixteen*:*R13Grouped*
      ENVIRONMENT ${gpus} LOCKSTEP_STREAM_ORDER=${order} LOCKSTEP_TEST_ZERO=${zero})
  endforeach()
endforeach()
lockstep_add_test(on_host_api_4_on_one_gpu cuda-on-host api_tests_on_host RANKS 4 ARGUMENTS --gtest_filter=Worlds.*
  ENVIRONMENT LOCKSTEP_TEST_DEVICE=cuda CUDA_VISIBLE_DEVICES=0 LOCKSTEP_TEST_PLAIN_MPI_INIT=1)
lockstep_add_test(on_host_tcp_2 cuda-on-host rank_tests_on_host RANKS 2
  ARGUMENTS --gtest_filter=*Conformance.*:Overlap.* ENVIRONMENT ${gpus} LOCKSTEP_TEST_TCP=1)
lockstep_add_test(on_host_ranks_2_eager cuda-on-host rank_tests_on_host
  RANKS 2 ARGUMENTS ${quick} ENVIRONMENT ${gpus} LOCKSTEP_STREAM_ORDER=-1)

add_executable(own_kernel_on_host usage/own_kernel_on_host.cpp)
target_include_directories(own_kernel_on_host PRIVATE "${PROJECT_SOURCE_DIR}/examples")
target_link_libraries(own_kernel_on_host PRIVATE lockstep_api lockstep_cuda_on_host)
lockstep_add_test(on_host_own_kernel cuda-on-host own_kernel_on_host RANKS 2 ENVIRONMENT ${gpus})

add_executable(lockstep_on_host)
target_link_libraries(lockstep_on_host PRIVATE lockstep_commands lockstep_cuda_on_host)
add_dependencies(program_tests lockstep_on_host)
target_sources(program_tests PRIVATE program/on_host_test.cpp)
set_property(SOURCE program/on_host_test.cpp PROPERTY COMPILE_DEFINITIONS
  LOCKSTEP_PROGRAM_ON_HOST="$<TARGET_FILE:lockstep_on_host>")
lockstep_add_test(on_host_program cuda-on-host program_tests
  ARGUMENTS --gtest_filter=OnHost.* ENVIRONMENT CUDA_VISIBLE_DEVICES= LOCKSTEP_STREAM_ORDER=1)
