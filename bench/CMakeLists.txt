find_package(benchmark REQUIRED)

add_executable(cohort_bench_ops ops.cc)
target_link_libraries(cohort_bench_ops PRIVATE cohort_policy cohort_cuda benchmark::benchmark_main)

add_executable(cohort_bench_coordinator coordinator.cc)
target_include_directories(cohort_bench_coordinator PRIVATE ../tests)
target_link_libraries(cohort_bench_coordinator PRIVATE cohort_cluster cohort_coordinator
  cohort_cuda benchmark::benchmark_main)

add_executable(cohort_bench_transports transports.cc)
target_link_libraries(cohort_bench_transports PRIVATE cohort_roles cohort_cuda)
