find_package(benchmark CONFIG QUIET)
if(benchmark_FOUND)
  add_executable(bench_kernels kernels.cpp)
  target_link_libraries(bench_kernels PRIVATE lockstep_kernels benchmark::benchmark hwy::hwy)
  lockstep_add_test(bench_kernels usage bench_kernels
    ARGUMENTS --benchmark_filter=swiglu --benchmark_min_time=0.001)
endif()

add_executable(count_scale count_scale.cpp)
target_link_libraries(count_scale PRIVATE lockstep_train lockstep_no_cuda)
target_link_options(count_scale PRIVATE LINKER:--wrap=open)
add_executable(plan_scale plan_scale.cpp)
target_link_libraries(plan_scale PRIVATE lockstep_study lockstep_no_cuda)

if(TARGET lockstep_cuda_on_host_traced AND NOT LOCKSTEP_SANITIZE)
  add_executable(count_step count_step.cpp)
  target_link_libraries(count_step PRIVATE lockstep_train lockstep_cuda_on_host_traced)
endif()
