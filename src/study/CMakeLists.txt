add_library(lockstep_study STATIC
  chart.cpp
  collective_costs.cpp
  csv.cpp
  gpu_sheets.cpp
  html.cpp
  launcher.cpp
  option_sweep.cpp
  prediction.cpp
  rank_sweep.cpp
  report_final_losses.cpp
  report_page.cpp
  report_runs.cpp
  run_log.cpp
  scaling_law.cpp
  study.cpp
  subprocess.cpp)
target_link_libraries(lockstep_study PUBLIC lockstep_train)
lockstep_optimize_lightly(lockstep_study PRIVATE)
