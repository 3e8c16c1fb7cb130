add_library(cohort_learner STATIC
  advantages.cc
  buffer.cc
  graph_cuts.cc
  held_prompt.cc
  learner.cc
  loss_scaler.cc
  model.cc
  objective.cc
  optimizer.cc
  packing.cc
  pass_input.cc
  python_loss.cc
  reference.cc
  schedule.cc
  state_files.cc
  survey.cc
  totals.cc
  unit_collectives.cc)
target_link_libraries(cohort_learner PUBLIC cohort_policy cohort_comm)
