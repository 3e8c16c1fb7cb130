add_library(cohort_rollout STATIC
  cuda_graph_cache.cc
  memory.cc
  sampler.cc
  scheduler.cc
  slot_pool.cc
  token_sampling.cc)
target_link_libraries(cohort_rollout PUBLIC cohort_policy)
