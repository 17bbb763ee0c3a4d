add_library(lockstep_optim STATIC
  adam_state.cpp
  gradient_reducer.cpp
  options.cpp
  param_layout.cpp
  reference_check.cpp
  reference_math.cpp
  sharded_adamw.cpp
  step_report.cpp
  weight_store.cpp)
target_link_libraries(lockstep_optim PUBLIC lockstep_core lockstep_kernels lockstep_comm)
