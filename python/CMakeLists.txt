# The content of the wheel, beside the package's Python source. pyproject.toml turns it on.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  native/module.cpp native/optimizer.cpp native/report.cpp native/world.cpp)
target_link_libraries(_core PRIVATE lockstep::lockstep)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF COMPILE_OPTIONS "-w;-fno-strict-aliasing")

# A wheel holds no symbolic links.
set_property(TARGET lockstep PROPERTY VERSION)
set_property(TARGET lockstep PROPERTY SOVERSION)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
set_target_properties(_core lockstep lockstep_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _core lockstep DESTINATION lockstep)
# For _libstdcxx.py.
execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=libstdc++.so
  OUTPUT_VARIABLE libstdcxx OUTPUT_STRIP_TRAILING_WHITESPACE)
file(REAL_PATH "${libstdcxx}" libstdcxx)
cmake_path(GET libstdcxx FILENAME libstdcxx)
file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/libstdcxx.txt" "${libstdcxx}")
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/libstdcxx.txt" DESTINATION lockstep)
if(SKBUILD)
  install(TARGETS lockstep_cli DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  install(PROGRAMS lockstep_tokenize.py DESTINATION "${SKBUILD_SCRIPTS_DIR}" RENAME lockstep-tokenize)
endif()
