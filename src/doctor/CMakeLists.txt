add_library(lockstep_doctor STATIC
  attention_trials.cpp bandwidths.cpp checks.cpp kernel_trials.cpp muon_trials.cpp trial.cpp values.cpp)
target_link_libraries(lockstep_doctor PUBLIC lockstep_optim)
