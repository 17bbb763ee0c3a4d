add_library(lockstep_train STATIC
  audit.cpp
  budget.cpp
  checkpoint_model.cpp
  data/batch_feeder.cpp
  data/batch_log.cpp
  data/bin_packing.cpp
  data/corpus_checks.cpp
  data/epoch_layout.cpp
  data/mixture.cpp
  data/run_data.cpp
  data/sequences.cpp
  export_files.cpp
  inputs.cpp
  metrics.cpp
  micro_batch.cpp
  model_export.cpp
  model_lookup.cpp
  model_runner.cpp
  optimized_weights.cpp
  run_folder.cpp
  sampler.cpp
  state_export.cpp
  step_costs.cpp
  step_set.cpp
  train_plan.cpp
  trainer.cpp)
target_link_libraries(lockstep_train PUBLIC lockstep_api)
