# The tree that `cmake --install` and CPack make. It names no path of its own, and so can be moved.

include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/lockstep")

# Dependencies outside the system's folders, such as conda's, must be found after installation too.
set_target_properties(lockstep lockstep_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS lockstep lockstep_cli EXPORT lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstep-targets.cmake DESTINATION "${package_folder}")
install(DIRECTORY include/lockstep TYPE INCLUDE)
install(PROGRAMS python/lockstep_tokenize.py TYPE BIN RENAME lockstep-tokenize)
install(DIRECTORY python/_lockstep_text DESTINATION share/lockstep/python FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)
install(PROGRAMS launch/run launch/supervise.sh launch/multi-host launch/slurm.sbatch DESTINATION "${CMAKE_INSTALL_DOCDIR}/launch")

# A program written for one release builds with every later one.
write_basic_package_version_file("${PROJECT_BINARY_DIR}/lockstep-config-version.cmake"
  COMPATIBILITY AnyNewerVersion)
install(FILES cmake/lockstep-config.cmake "${PROJECT_BINARY_DIR}/lockstep-config-version.cmake"
  DESTINATION "${package_folder}")

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()
set(CPACK_GENERATOR TGZ)
find_program(LOCKSTEP_DPKG_SHLIBDEPS dpkg-shlibdeps)
if(LOCKSTEP_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_DIRECTORY "${PROJECT_BINARY_DIR}/packages")
set(CPACK_PACKAGE_FILE_NAME "lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_PACKAGE_DESCRIPTION "A C++20 library for clipped, mixed-precision, sharded AdamW, and a trainer built on it.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_MAINTAINER "The Lockstep project")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# The headers include mpi.h, and the program needs mpirun.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libopenmpi-dev, openmpi-bin")
include(CPack)
