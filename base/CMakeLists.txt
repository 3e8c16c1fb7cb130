add_library(cohort_base STATIC
  checksum.cc
  child.cc
  files.cc
  json_file.cc
  log.cc
  network.cc
  python.cc
  signals.cc)
target_link_libraries(cohort_base PUBLIC fmt::fmt nlohmann_json::nlohmann_json spdlog::spdlog)
target_include_directories(cohort_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
set_source_files_properties(python.cc PROPERTIES COMPILE_DEFINITIONS
  "BUILD_PYTHON=\"${Python3_EXECUTABLE}\";CHECKOUT_PACKAGES=\"${PROJECT_SOURCE_DIR}/python\"")
