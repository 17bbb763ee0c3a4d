add_library(lockstep_model STATIC
  activation.cpp
  containers.cpp
  cross_entropy_head.cpp
  frozen_weights.cpp
  gpt2.cpp
  gpt2_json.cpp
  layer.cpp
  layers.cpp
  model_source.cpp
  param_list.cpp)
target_link_libraries(lockstep_model PUBLIC lockstep_core lockstep_io lockstep_kernels)
