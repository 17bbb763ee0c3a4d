# Programs as each release had them, which every later one must build and run. Never edit them.
# 0.1.0 is commit e93ca5e: examples, the code of the manual's pages, and tests of the API.
# tests/python/test_released.py runs its commands.sh, and test_jobs.py its Python programs.

foreach(program own_buffers fp16_overflow readme_snippets api_snippets checkpoints_snippets layers_snippets)
  add_executable(released_${program} 0.1.0/${program}.cpp)
  target_link_libraries(released_${program} PRIVATE lockstep::lockstep)
  lockstep_add_test(released_${program} released released_${program} RANKS 2 ENVIRONMENT CUDA_VISIBLE_DEVICES=)
endforeach()

add_executable(released_api_tests
  0.1.0/layers_test.cpp 0.1.0/options_test.cpp 0.1.0/pieces_test.cpp ../api/support.cpp)
target_link_libraries(released_api_tests PRIVATE rank_support ${cuda_back_end})
lockstep_add_test(released_api released released_api_tests RANKS 2 ENVIRONMENT LOCKSTEP_TEST_DEVICE=cpu)
