add_library(lockstep_study STATIC
  chart.cpp
  collective_costs.cpp
  prediction.cpp
  report_page.cpp
  run_log.cpp
  subprocess.cpp
  sweep.cpp)
target_link_libraries(lockstep_study PUBLIC lockstep_train)
lockstep_optimize_lightly(lockstep_study PRIVATE)
