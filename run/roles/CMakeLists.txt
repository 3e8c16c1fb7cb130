add_library(cohort_roles STATIC
  process_context.cc
  rank.cc
  self_test.cc
  worker.cc)
target_link_libraries(cohort_roles PUBLIC cohort_cluster cohort_learner cohort_rollout)
