add_library(cohort_cli STATIC
  check.cc
  commands.cc
  estimate.cc
  evaluate.cc
  export.cc
  memory_report.cc
  process_memory.cc
  recorder.cc
  saver.cc
  serve.cc
  start_up.cc
  sweep.cc
  sweep_plan.cc
  train.cc)
target_link_libraries(cohort_cli
  PUBLIC cohort_coordinator cohort_report cohort_roles cohort_store PRIVATE CLI11::CLI11)
target_compile_definitions(cohort_cli PRIVATE COHORT_VERSION="${PROJECT_VERSION}")
# CLI11 is slow to compile, so it does not hold up the other files.
set_source_files_properties(commands.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(cohort main.cc)
target_link_libraries(cohort PRIVATE cohort_cli cohort_cuda)
