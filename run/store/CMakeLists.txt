add_library(cohort_store STATIC
  best_model.cc
  branch.cc
  checkpoint.cc
  folder_lock.cc
  migration.cc
  model_writer.cc
  prefetched.cc
  resume.cc
  run_folder.cc
  trainer_checkpoint.cc)
target_link_libraries(cohort_store PUBLIC cohort_config cohort_learner)

# Which metrics are best at their lowest. `cohort compare` reads the same file.
set(lower_is_better ${PROJECT_SOURCE_DIR}/python/cohort/comparing/lower_is_better.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${lower_is_better})
file(STRINGS ${lower_is_better} patterns)
list(JOIN patterns "|" patterns)
target_compile_definitions(cohort_store PRIVATE "LOWER_IS_BETTER=\"(eval/)?(${patterns})\"")
