add_library(lockstep_train STATIC
  batch_feeder.cpp
  inputs.cpp
  model_runner.cpp
  run_folder.cpp
  runtime.cpp
  sampler.cpp
  state_export.cpp
  train_plan.cpp
  trainer.cpp
  windows.cpp)
target_link_libraries(lockstep_train PUBLIC lockstep_model lockstep_optim PRIVATE lockstep_xxhash)
