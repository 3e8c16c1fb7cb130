find_package(GTest REQUIRED)

add_executable(cohort_tests
  comm/codec_test.cc
  comm/delta_test.cc
  comm/weight_sync_test.cc
  learner/advantages_test.cc
  learner/loss_scaler_test.cc
  learner/loss_test.cc
  learner/optimizer_test.cc
  learner/packing_test.cc
  learner/sharding_test.cc
  policy/decoder_test.cc
  policy/fp8_test.cc
  policy/ops_test.cc
  policy/safetensors_test.cc
  rollout/scheduler_test.cc
  rollout/token_sampling_test.cc
  run/config_test.cc
  run/coordinator_test.cc
  run/launch_test.cc
  run/scores_test.cc
  run/sweep_plan_test.cc)
target_link_libraries(cohort_tests PRIVATE cohort_run GTest::gmock_main)
target_include_directories(cohort_tests PRIVATE .)
target_compile_definitions(cohort_tests PRIVATE COHORT_ROOT="${PROJECT_SOURCE_DIR}")
target_compile_options(cohort_tests PRIVATE -O0)  # builds twice as fast

add_executable(cohort_probe policy/probe.cc)
target_link_libraries(cohort_probe PRIVATE cohort_policy)

# The readers are compiled again, with sanitizers.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_executable(cohort_fuzz fuzz.cc ../src/comm/codec.cc ../src/comm/delta.cc ../src/policy/safetensors.cc)
target_include_directories(cohort_fuzz PRIVATE .)
target_link_libraries(cohort_fuzz PRIVATE cohort_comm nlohmann_json::nlohmann_json)
target_compile_options(cohort_fuzz PRIVATE -O0 ${sanitizers})
target_link_options(cohort_fuzz PRIVATE ${sanitizers})

add_library(one_line MODULE ../examples/one_line.cc)
add_library(native_rewards MODULE python/native_rewards.cc)
foreach(library one_line native_rewards)
  target_include_directories(${library} PRIVATE ../include)
endforeach()
