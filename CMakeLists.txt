cmake_minimum_required(VERSION 3.26)
project(cohort VERSION 0.1.0 LANGUAGES NONE)

option(COHORT_TESTS "Build the tests and the benchmarks" OFF)
# Most of a file's time goes to its headers and their templates, which a batch of files shares.
option(CMAKE_UNITY_BUILD "Compile source files in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# GNU ld does not escape spaces in its list of inputs, so every build would link again.
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
include(cmake/requirements.cmake)
include(cmake/libtorch.cmake)
include(cmake/cuda.cmake)

# A sum must round the same way wherever it is inlined, so the compiler may not fuse operations.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
include_directories(${PROJECT_SOURCE_DIR})

add_subdirectory(base)
add_subdirectory(policy)
add_subdirectory(comm)
add_subdirectory(rollout)
add_subdirectory(learner)
add_subdirectory(cuda)
add_subdirectory(run)
if(COHORT_TESTS)
  add_subdirectory(tests)
  if(why_no_cuda)  # they measure CPUs
    add_subdirectory(bench)
  endif()
endif()
if(SKBUILD)
  include(cmake/package.cmake)
endif()
