add_library(cohort_report STATIC
  caller_link.cc
  loggers.cc
  metrics.cc
  progress.cc
  report.cc
  samples.cc)
target_link_libraries(cohort_report PUBLIC cohort_config)
