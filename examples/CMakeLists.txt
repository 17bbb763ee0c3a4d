add_subdirectory(own_buffers)
if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(own_kernel)
endif()

add_executable(fp16_overflow fp16_overflow/main.cpp)
target_link_libraries(fp16_overflow PRIVATE lockstep::lockstep)

add_executable(llama llama/main.cpp)
target_link_libraries(llama PRIVATE lockstep::lockstep)

add_executable(zero3 zero3/main.cpp)
target_link_libraries(zero3 PRIVATE lockstep::lockstep)

find_package(ZLIB QUIET)
if(ZLIB_FOUND)
  add_executable(fashion_mnist fashion_mnist/main.cpp)
  target_link_libraries(fashion_mnist PRIVATE lockstep::lockstep ZLIB::ZLIB)
endif()
