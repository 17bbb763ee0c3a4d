# The manifest's reader is compiled here, which spares the fuzzers MPI.
add_library(fuzz_readers OBJECT entry.cpp readers.cpp "${PROJECT_SOURCE_DIR}/src/checkpoint/manifest.cpp")
target_include_directories(fuzz_readers PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(fuzz_readers PUBLIC lockstep_model)

foreach(reader safetensors tokens documents vocabulary config adapter manifest)
  add_executable(fuzz_${reader})
  target_link_libraries(fuzz_${reader} PRIVATE fuzz_readers -fsanitize=fuzzer)
endforeach()
