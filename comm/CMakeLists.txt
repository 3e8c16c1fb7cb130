add_library(cohort_comm STATIC
  broadcast.cc
  codec.cc
  curve_key.cc
  delta.cc
  gloo.cc
  process_group.cc
  server.cc
  socket.cc
  store.cc
  weight_mirror.cc
  weight_source.cc)
target_include_directories(cohort_comm SYSTEM PUBLIC ${MSGPACK_INCLUDE_DIR})
target_compile_definitions(cohort_comm PUBLIC MSGPACK_NO_BOOST)
target_link_libraries(cohort_comm PUBLIC cohort_policy cppzmq)

# ProcessGroupGloo.hpp includes five headers that LibTorch does not ship. gloo.cc declares the little
# that it needs from them, so empty files do.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT empty/gloo/${header}.h CONTENT "")
endforeach()
target_include_directories(cohort_comm PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/empty)
