# cuDNN compiles an attention kernel with no GPU, and then wants a driver to load it.
add_library(loading_driver SHARED loading_driver.cpp)
set_target_properties(loading_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_executable(cudnn_plan_tests plans_test.cpp)
target_link_libraries(cudnn_plan_tests PRIVATE lockstep_test_support lockstep_cuda GTest::gtest_main)
add_dependencies(cudnn_plan_tests loading_driver)
lockstep_add_test(cudnn_plans cudnn-plans cudnn_plan_tests)
set_property(TEST cudnn_plans PROPERTY ENVIRONMENT_MODIFICATION
  "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:loading_driver>"
  "LD_LIBRARY_PATH=path_list_append:${CUBLAS_LIBRARY_DIR}")
