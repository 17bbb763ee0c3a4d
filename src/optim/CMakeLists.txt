add_library(lockstep_optim STATIC
  adam_state.cpp
  gradient_reducer.cpp
  group_table.cpp
  option_checks.cpp
  ordered_reference.cpp
  param_layout.cpp
  reference_check.cpp
  reference_math.cpp
  replica_check.cpp
  result_ring.cpp
  step_engine.cpp
  step_snapshot.cpp
  tensor_store.cpp
  weight_gatherer.cpp)
target_link_libraries(lockstep_optim PUBLIC lockstep_core lockstep_kernels lockstep_comm)
