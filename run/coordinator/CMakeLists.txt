add_library(cohort_coordinator STATIC
  batches.cc
  coordinator.cc
  dispatcher.cc
  evaluator.cc
  image_queue.cc
  loss_relay.cc
  scores.cc
  step_trainer.cc
  throughput.cc
  update.cc
  weight_syncs.cc)
target_link_libraries(cohort_coordinator PUBLIC cohort_config)
