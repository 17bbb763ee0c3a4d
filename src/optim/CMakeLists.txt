add_library(lockstep_optim STATIC
  gradient_reducer.cpp
  group_table.cpp
  guard/result_ring.cpp
  guard/step_counts.cpp
  guard/step_guard.cpp
  layout/param_layout.cpp
  option_checks.cpp
  rules/adamw.cpp
  rules/adamw_reference.cpp
  step_engine.cpp
  store/bucket_reduction.cpp
  store/element_array.cpp
  store/grad_store.cpp
  store/state_view.cpp
  store/storage.cpp
  store/weight_store.cpp
  store/whole_tensors.cpp
  verify/ordered_reference.cpp
  verify/reference_check.cpp
  verify/reference_math.cpp
  verify/replica_check.cpp
  verify/step_snapshot.cpp
  weight_all_gather.cpp)
target_link_libraries(lockstep_optim PUBLIC lockstep_core lockstep_kernels lockstep_comm)
