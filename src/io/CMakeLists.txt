add_library(lockstep_io STATIC
  corpus.cpp
  file_lock.cpp
  input_file.cpp
  json.cpp
  mapped_file.cpp
  new_file.cpp
  safetensors.cpp)
target_link_libraries(lockstep_io PUBLIC lockstep_core nlohmann_json::nlohmann_json)
