add_library(lockstep_train STATIC
  batch_feeder.cpp
  gpu_choice.cpp
  inputs.cpp
  model_runner.cpp
  run_folder.cpp
  runtime.cpp
  sampler.cpp
  state_export.cpp
  train_plan.cpp
  trainer.cpp
  windows.cpp)
# A program adds the back end that gpu_platform.hpp declares: lockstep_cuda, or the tests' emulation.
target_link_libraries(lockstep_train PUBLIC lockstep_model lockstep_optim PRIVATE lockstep_xxhash)
