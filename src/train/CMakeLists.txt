add_library(lockstep_train STATIC
  audit.cpp
  batch_feeder.cpp
  batch_log.cpp
  inputs.cpp
  micro_batch.cpp
  model_runner.cpp
  optimized_weights.cpp
  run_folder.cpp
  sampler.cpp
  state_export.cpp
  step_costs.cpp
  step_set.cpp
  train_plan.cpp
  trainer.cpp
  windows.cpp)
target_link_libraries(lockstep_train PUBLIC lockstep_api)
