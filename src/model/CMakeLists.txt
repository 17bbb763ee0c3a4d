add_library(lockstep_model STATIC
  families/gpt2.cpp
  families/llama.cpp
  families/qwen2.cpp
  families/registry.cpp
  frozen_weights.cpp
  hf/config_fields.cpp
  hf/config_file.cpp
  hf/model_source.cpp
  hf/rope_fields.cpp
  layers/activation.cpp
  layers/containers.cpp
  layers/cross_entropy_head.cpp
  layers/layer.cpp
  layers/layers.cpp
  layers/linear.cpp
  layers/rotary.cpp
  param_list.cpp)
target_link_libraries(lockstep_model PUBLIC lockstep_core lockstep_io lockstep_kernels)
