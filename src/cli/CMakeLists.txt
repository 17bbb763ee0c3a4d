add_executable(lockstep_cli
  bench_step.cpp
  command_line.cpp
  console.cpp
  eval.cpp
  main.cpp
  option_file.cpp
  progress.cpp
  sample.cpp
  summary.cpp
  train.cpp)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep)
target_compile_definitions(lockstep_cli PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(lockstep_cli PRIVATE lockstep_train CLI11::CLI11 tomlplusplus::tomlplusplus)
