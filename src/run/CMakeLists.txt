add_library(cohort_run STATIC
  batches.cc
  check.cc
  checkpoint.cc
  child.cc
  config.cc
  config_keys.cc
  coordinator.cc
  devices.cc
  dispatcher.cc
  estimate.cc
  evaluate.cc
  evaluator.cc
  export.cc
  files.cc
  folder_lock.cc
  follower.cc
  invitation.cc
  janitor.cc
  launch.cc
  log.cc
  loggers.cc
  machine.cc
  metrics.cc
  peers.cc
  progress.cc
  python.cc
  rank.cc
  report.cc
  resume.cc
  role.cc
  run_folder.cc
  samples.cc
  scores.cc
  setting.cc
  signals.cc
  sites.cc
  start_up.cc
  suggestions.cc
  sweep.cc
  sweep_plan.cc
  switchboard.cc
  syncs.cc
  train.cc
  update.cc
  worker.cc)
target_link_libraries(cohort_run PUBLIC spdlog::spdlog cohort_learner cohort_rollout
                                 PRIVATE yaml-cpp::yaml-cpp)
set_source_files_properties(python.cc PROPERTIES COMPILE_DEFINITIONS
  "BUILD_PYTHON=\"${Python3_EXECUTABLE}\";CHECKOUT_PACKAGES=\"${PROJECT_SOURCE_DIR}/python\"")

# Apart, so that the tests can link it with their stand-in for a GPU.
add_library(cohort_main OBJECT main.cc)
target_link_libraries(cohort_main PUBLIC cohort_run PRIVATE CLI11::CLI11)
target_compile_definitions(cohort_main PRIVATE COHORT_VERSION="${PROJECT_VERSION}")

add_executable(cohort)
target_link_libraries(cohort PRIVATE cohort_main cohort_cuda)
