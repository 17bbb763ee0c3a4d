# The toolchain and libraries for a machine without root. setup.sh names the same for apt.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake
  - ninja
  - ccache
  - openmpi
  - libhwy
  - benchmark
  - fmt
  - cli11
  - tomlplusplus
  - nlohmann_json
  - xxhash
  - gtest
  - gmock
  - libboost-devel
  - zlib
  - pip
  - coreutils
  - util-linux
