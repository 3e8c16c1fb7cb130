add_library(cohort_cluster STATIC
  cleanup_process.cc
  devices.cc
  fault_policy.cc
  follower.cc
  launch.cc
  local_processes.cc
  machine_table.cc
  peer_router.cc
  peers.cc
  placement.cc
  rendezvous_file.cc
  text_worker_client.cc)
target_link_libraries(cohort_cluster PUBLIC cohort_comm cohort_config cohort_policy)
# An object file of its own, so that the tests can link threads in place of child processes.
set_source_files_properties(local_processes.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
