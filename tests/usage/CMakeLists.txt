# What users see: the shared library, through the manual's snippets, the examples and the packages.

function(lockstep_add_snippets name page)
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
  set(script "${CMAKE_CURRENT_SOURCE_DIR}/extract_snippets.cmake")
  add_custom_command(OUTPUT "${source}" DEPENDS "${PROJECT_SOURCE_DIR}/${page}" "${script}" VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DPAGE=${PROJECT_SOURCE_DIR}/${page}" "-DOUTPUT=${source}" -P "${script}")
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE lockstep::lockstep)
  lockstep_add_test(${name} usage ${name} RANKS 2)
endfunction()

lockstep_add_snippets(readme_snippets README.md)
lockstep_add_snippets(api_snippets docs/api.md)
lockstep_add_snippets(checkpoints_snippets docs/checkpoints.md)
lockstep_add_snippets(layers_snippets docs/layers.md)

foreach(example own_buffers fp16_overflow fashion_mnist zero3)
  if(TARGET ${example})
    lockstep_add_test(example_${example} usage ${example} RANKS 2 ENVIRONMENT CUDA_VISIBLE_DEVICES=)
    set_tests_properties(example_${example} PROPERTIES SKIP_REGULAR_EXPRESSION "install dataset-fashion-mnist")
  endif()
endforeach()
if(TARGET llama)
  lockstep_add_test(example_llama usage llama RANKS 2
    ARGUMENTS "${PROJECT_SOURCE_DIR}/README.md" ENVIRONMENT CUDA_VISIBLE_DEVICES=)
endif()
if(TARGET own_kernel)
  lockstep_add_test(example_own_kernel usage own_kernel RANKS 1)
  set_tests_properties(example_own_kernel PROPERTIES SKIP_REGULAR_EXPRESSION "`device` cuda: ")
endif()

# A .deb cannot say what it depends on if that came from conda.
set(routes tree tarball)
if(LOCKSTEP_DPKG_SHLIBDEPS AND xxhash_LIBRARY MATCHES "^/usr/lib/")
  list(APPEND routes deb)
endif()
if(LOCKSTEP_INSTALL AND NOT LOCKSTEP_SANITIZE)
  add_test(NAME packages COMMAND "${PROJECT_SOURCE_DIR}/tools/check-packages" "${PROJECT_BINARY_DIR}" ${routes})
  set_tests_properties(packages PROPERTIES LABELS usage TIMEOUT 600)
  lockstep_set_environment(packages)
endif()
