add_library(lockstep_io STATIC
  corpus.cpp
  document_index.cpp
  event_file.cpp
  file_list.cpp
  file_lock.cpp
  foreign_format.cpp
  held_folder.cpp
  hub_cache.cpp
  input_file.cpp
  json.cpp
  mapped_file.cpp
  new_file.cpp
  safetensors.cpp
  token_file.cpp
  token_layout.cpp
  vocabulary_hash.cpp
  weight_files.cpp)
target_link_libraries(lockstep_io PUBLIC lockstep_core nlohmann_json::nlohmann_json)
