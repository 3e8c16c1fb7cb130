add_library(cohort_rollout STATIC
  draws.cc memory.cc replays.cc sampler.cc scheduler.cc slot_pool.cc token_sampling.cc)
target_link_libraries(cohort_rollout PUBLIC cohort_policy cohort_comm)
