# The tests link these objects a second time, against their emulation of CUDA.
add_library(lockstep_commands OBJECT
  bench_save.cpp
  bench_step.cpp
  command_line.cpp
  console.cpp
  counts.cpp
  data.cpp
  data_place.cpp
  doctor.cpp
  eval.cpp
  export.cpp
  introduction.cpp
  main.cpp
  option_file.cpp
  plan.cpp
  plan_output.cpp
  progress.cpp
  report.cpp
  run_record.cpp
  sample.cpp
  scale.cpp
  signals.cpp
  summary.cpp
  sweep.cpp
  text_codec.cpp
  train.cpp
  train_command.cpp
  training_job.cpp
  tuning_options.cpp)
lockstep_optimize_lightly(lockstep_commands PRIVATE)
target_link_libraries(lockstep_commands
  PRIVATE lockstep_doctor lockstep_study CLI11::CLI11 tomlplusplus::tomlplusplus)

add_executable(lockstep_cli)
add_executable(lockstep::program ALIAS lockstep_cli)
set_target_properties(lockstep_cli PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME program)
target_link_libraries(lockstep_cli PRIVATE lockstep_commands lockstep_cuda)

configure_file("${PROJECT_SOURCE_DIR}/python/lockstep_tokenize.py"
  "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lockstep-tokenize" COPYONLY)
set(python_folder "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/../share/lockstep/python")
file(MAKE_DIRECTORY "${python_folder}")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python/_lockstep_text" "${python_folder}/_lockstep_text" SYMBOLIC)
