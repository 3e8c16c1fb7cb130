add_library(cohort_report STATIC
  caller_link.cc
  diagnosis.cc
  examples.cc
  loggers.cc
  metrics.cc
  progress.cc
  report.cc
  samples.cc
  score_floors.cc
  terminal_text.cc)
target_link_libraries(cohort_report PUBLIC cohort_config)
