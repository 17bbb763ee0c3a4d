add_library(lockstep_model STATIC
  activation.cpp
  architectures.cpp
  config_fields.cpp
  config_file.cpp
  containers.cpp
  cross_entropy_head.cpp
  frozen_weights.cpp
  gpt2_json.cpp
  layer.cpp
  layers.cpp
  linear.cpp
  llama_json.cpp
  model_source.cpp
  param_list.cpp
  rotary.cpp)
target_link_libraries(lockstep_model PUBLIC lockstep_core lockstep_io lockstep_kernels)
