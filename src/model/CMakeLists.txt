add_library(lockstep_model STATIC
  families/gpt2.cpp
  families/llama.cpp
  families/mistral.cpp
  families/qwen2.cpp
  families/qwen3.cpp
  families/registry.cpp
  frozen_weights.cpp
  hf/adapter.cpp
  hf/companions.cpp
  hf/config_fields.cpp
  hf/config_file.cpp
  hf/model_files.cpp
  hf/model_source.cpp
  hf/resize.cpp
  hf/rope_fields.cpp
  hf/tuned_config.cpp
  layers/activation.cpp
  layers/attention.cpp
  layers/containers.cpp
  layers/cross_entropy_head.cpp
  layers/layer.cpp
  layers/layers.cpp
  layers/linear.cpp
  layers/lora.cpp
  layers/rotary.cpp
  param_list.cpp)
target_link_libraries(lockstep_model PUBLIC lockstep_core lockstep_io lockstep_kernels)
