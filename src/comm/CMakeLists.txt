add_library(cohort_comm STATIC codec.cc socket.cc weight_sync.cc)
target_include_directories(cohort_comm SYSTEM PUBLIC ${MSGPACK_INCLUDE_DIR})
target_compile_definitions(cohort_comm PUBLIC MSGPACK_NO_BOOST)
target_link_libraries(cohort_comm PUBLIC libtorch cppzmq)
