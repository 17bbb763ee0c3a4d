add_library(lockstep_checkpoint STATIC
  catalog.cpp
  load.cpp
  manifest.cpp
  save.cpp
  shared_folder.cpp
  state_hash.cpp
  step_names.cpp
  tensor_writer.cpp
  verify.cpp
  waves.cpp
  weight_export.cpp)
target_link_libraries(lockstep_checkpoint PUBLIC lockstep_io lockstep_optim)
