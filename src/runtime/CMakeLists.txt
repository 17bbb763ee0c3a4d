add_library(lockstep_runtime STATIC
  gpu_choice.cpp
  gpu_placement.cpp
  optimizer_plan.cpp
  placement.cpp
  runtime.cpp
  tensor_checker.cpp)
# A program adds the CUDA back end: lockstep_cuda, lockstep_no_cuda or the tests' emulation.
target_link_libraries(lockstep_runtime PUBLIC lockstep_model lockstep_optim)
