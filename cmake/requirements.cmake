# Finds the compiler and the C++ libraries, and names all that are missing in one error.
include(CheckLanguage)

function(refuse_build problem)
  file(STRINGS ${PROJECT_SOURCE_DIR}/apt-packages.txt packages)
  list(JOIN packages " " packages)
  # CMake keeps indented lines as they are, so the commands can be copied.
  message(FATAL_ERROR
    " ${problem}\n \n"
    " On Debian 12, Ubuntu 24.04 or later:\n"
    "   sudo apt install ${packages}\n \n"
    " In a conda environment, which must then be activated again:\n"
    "   conda install -c conda-forge cxx-compiler cli11 cppzmq fmt libhwy msgpack-cxx"
    " nlohmann_json 'spdlog>=1.12' xxhash yaml-cpp\n")
endfunction()

if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  message(FATAL_ERROR "cohort runs on Linux only.")
endif()
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # so that the next attempt looks again
  refuse_build("cohort needs a C++ compiler, and found none that works.")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  refuse_build("cohort needs g++ 12 or later, not ${CMAKE_CXX_COMPILER_VERSION}. CXX names another.")
endif()

set(missing)
macro(require package)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing "${package} ${ARGN}")
  endif()
endmacro()
macro(require_header variable header)
  find_path(${variable} ${header})
  if(NOT ${variable})
    list(APPEND missing ${header})
  endif()
endmacro()

# conda's compilers lie in the environment that has the libraries, and do not always say so.
cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH tools)
if(EXISTS ${tools}/../conda-meta)
  cmake_path(GET tools PARENT_PATH conda_prefix)
  list(APPEND CMAKE_PREFIX_PATH ${conda_prefix})
endif()

require(CLI11 2.1)
require(cppzmq 4.9)
require(fmt 9)
require(hwy 1.0.3)
require(nlohmann_json 3.11)
require(spdlog 1.10)
require(yaml-cpp 0.7)
# msgpack's own package file demands Boost, which its headers do without.
require_header(MSGPACK_INCLUDE_DIR msgpack.hpp)
require_header(XXHASH_INCLUDE_DIR xxhash.h)
if(spdlog_FOUND AND NOT SPDLOG_FMT_EXTERNAL)  # two versions of fmt cannot share a file
  list(APPEND missing "a spdlog without a copy of fmt inside")
endif()
if(missing)
  list(JOIN missing ", " missing)
  refuse_build("cohort needs these C++ libraries, or later versions of them: ${missing}.")
endif()

if(NOT TARGET yaml-cpp::yaml-cpp)  # before 0.8
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()
