add_library(cohort_rollout STATIC
  cache_layout.cc
  cuda_graph_cache.cc
  kv_cache.cc
  limits.cc
  memory.cc
  sampler.cc
  scheduler.cc
  stop_rule.cc
  token_sampling.cc)
target_link_libraries(cohort_rollout PUBLIC cohort_policy)
