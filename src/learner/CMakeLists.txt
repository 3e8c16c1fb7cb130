add_library(cohort_learner STATIC
  advantages.cc
  learner.cc
  loss.cc
  model.cc
  optimizer.cc
  packing.cc
  schedule.cc)
target_link_libraries(cohort_learner PUBLIC cohort_policy cohort_comm)
