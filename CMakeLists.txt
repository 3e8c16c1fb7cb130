cmake_minimum_required(VERSION 3.25)
project(cohort VERSION 0.1.0 LANGUAGES CXX)

option(COHORT_TESTS "Build the tests and the benchmarks" OFF)
option(COHORT_CUDA "Build for GPUs too, which needs nvcc and a LibTorch with CUDA" OFF)
# Most of a file's time goes to its headers and their templates, which a batch of files shares.
option(CMAKE_UNITY_BUILD "Compile source files in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

if(COHORT_CUDA)
  # Later GPUs compile the PTX of sm_90 when they first load it.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "")
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # src/cuda names it
  enable_language(CUDA)
endif()

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)
include(cmake/libtorch.cmake)
find_package(CLI11 REQUIRED)
find_package(cppzmq REQUIRED)
find_package(hwy 1.2 REQUIRED)
# msgpack's own package file demands Boost, which its headers do without.
find_path(MSGPACK_INCLUDE_DIR msgpack.hpp REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(spdlog REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_package(yaml-cpp 0.8 REQUIRED)

# A sum must round the same way wherever it is inlined, so the compiler may not fuse operations.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
include_directories(src)

add_subdirectory(src/policy)
add_subdirectory(src/comm)
add_subdirectory(src/rollout)
add_subdirectory(src/learner)
add_subdirectory(src/cuda)
add_subdirectory(src/run)
if(COHORT_TESTS)
  add_subdirectory(tests)
  if(NOT COHORT_CUDA)  # they measure CPUs
    add_subdirectory(bench)
  endif()
endif()
