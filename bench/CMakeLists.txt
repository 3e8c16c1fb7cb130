find_package(benchmark REQUIRED)

add_executable(cohort_bench_ops ops.cc)
target_link_libraries(cohort_bench_ops PRIVATE cohort_policy benchmark::benchmark_main)
