find_package(GTest REQUIRED)

add_library(stand_in OBJECT stand_in/cuda_ops.cc stand_in/device.cc stand_in/gpu.cc stand_in/nccl.cc)
target_link_libraries(stand_in PUBLIC cohort_comm)
target_include_directories(stand_in PRIVATE .)
target_compile_options(stand_in PRIVATE -O0)

add_executable(cohort_stand_in)
target_link_libraries(cohort_stand_in PRIVATE cohort_main stand_in)

# The tests whose names begin with Gpu run on the stand-in in cohort_tests, and on a GPU in
# cohort_gpu_tests.
add_library(gpu_tests OBJECT comm/nccl_test.cc policy/ops_test.cc rollout/draws_test.cc
  rollout/replays_test.cc)
target_link_libraries(gpu_tests PUBLIC cohort_rollout GTest::gmock_main)
target_include_directories(gpu_tests PUBLIC .)
target_compile_options(gpu_tests PUBLIC -O0)  # builds twice as fast

add_executable(cohort_gpu_tests)
target_link_libraries(cohort_gpu_tests PRIVATE gpu_tests cohort_cuda)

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
  policy/rounding_test.cc
  policy/safetensors_test.cc
  rollout/memory_test.cc
  rollout/scheduler_test.cc
  rollout/token_sampling_test.cc
  run/config_test.cc
  run/coordinator_test.cc
  run/devices_test.cc
  run/launch_test.cc
  run/scores_test.cc
  run/sweep_plan_test.cc
  stand_in/stand_in_test.cc)
target_link_libraries(cohort_tests PRIVATE cohort_run gpu_tests stand_in)
target_compile_definitions(cohort_tests PRIVATE COHORT_ROOT="${PROJECT_SOURCE_DIR}")

add_executable(cohort_probe policy/probe.cc)
target_link_libraries(cohort_probe PRIVATE cohort_policy cohort_cuda)

# The readers are compiled again, with sanitizers.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_executable(cohort_fuzz fuzz.cc ../src/comm/codec.cc ../src/comm/delta.cc
  ../src/policy/checksum.cc ../src/policy/safetensors.cc)
target_include_directories(cohort_fuzz SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_include_directories(cohort_fuzz PRIVATE .)
target_link_libraries(cohort_fuzz PRIVATE cohort_comm nlohmann_json::nlohmann_json)
target_compile_options(cohort_fuzz PRIVATE -O0 ${sanitizers})
target_link_options(cohort_fuzz PRIVATE ${sanitizers})

add_library(one_line MODULE ../examples/one_line.cc)
add_library(native_rewards MODULE python/native_rewards.cc)
foreach(library one_line native_rewards)
  target_include_directories(${library} PRIVATE ../include)
endforeach()
