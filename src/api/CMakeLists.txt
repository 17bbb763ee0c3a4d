add_library(lockstep_api STATIC
  checkpoints.cpp
  context.cpp
  nn/built_in_layers.cpp
  nn/containers.cpp
  nn/layer_core.cpp
  nn/layer_parameters.cpp
  nn/losses.cpp
  nn/sharding.cpp
  optimizer_settings.cpp
  pieces.cpp
  sharded_adamw.cpp
  step_report.cpp
  world.cpp)
target_link_libraries(lockstep_api PUBLIC lockstep_checkpoint lockstep_runtime)

# What users link. Of its dependencies, only MPI shows.
add_library(lockstep SHARED $<TARGET_OBJECTS:lockstep_api>)
add_library(lockstep::lockstep ALIAS lockstep)
target_link_libraries(lockstep PUBLIC MPI::MPI_CXX PRIVATE lockstep_cuda lockstep_api)
target_compile_features(lockstep PUBLIC cxx_std_20)
target_include_directories(lockstep PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
# It cannot be unloaded, since it may have an exit handler and threads.
target_link_options(lockstep PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,-z,defs,-z,nodelete")
set_target_properties(lockstep PROPERTIES
  LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
