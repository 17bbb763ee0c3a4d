# The two readers outside `io` are compiled here, which spares the fuzzers MPI and the kernels.
set(sources checkpoint/manifest model/config_fields model/config_file model/gpt2_json model/llama_json)
list(TRANSFORM sources REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0.cpp")
add_library(fuzz_readers OBJECT entry.cpp readers.cpp ${sources})
target_include_directories(fuzz_readers PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(fuzz_readers PUBLIC lockstep_io)

foreach(reader safetensors tokens config manifest)
  add_executable(fuzz_${reader})
  target_link_libraries(fuzz_${reader} PRIVATE fuzz_readers -fsanitize=fuzzer)
endforeach()
