# Enables CUDA if it can be used. Otherwise `why_no_cuda` tells the user what is lacking.
set(COHORT_BUILD "$ENV{COHORT_BUILD}" CACHE STRING "cpu, cuda, or empty for cuda where it can be built")
if(NOT COHORT_BUILD MATCHES "^(cpu|cuda|)$")
  message(FATAL_ERROR "COHORT_BUILD is ${COHORT_BUILD}, but it must be cpu or cuda.")
endif()

function(find_obstacle_to_cuda result)
  if(COHORT_BUILD STREQUAL cpu)
    set(${result} "COHORT_BUILD was cpu" PARENT_SCOPE)
    return()
  elseif(NOT torch_cuda_version)
    set(${result} "PyTorch ${torch_version} has no CUDA" PARENT_SCOPE)
    return()
  endif()
  string(REGEX MATCH "^[0-9]+" major ${torch_cuda_version})
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
               HINTS ENV CUDA_HOME ${conda_prefix} /usr/local/cuda-${major} PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc)
    set(${result} "no CUDA toolkit was found, and PyTorch needs one of version ${major}" PARENT_SCOPE)
    return()
  endif()
  set(host_compiler ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX} ${CMAKE_CXX_COMPILER})
  list(GET host_compiler 0 host_compiler)
  # LibTorch's headers include these.
  file(CONFIGURE OUTPUT probe.cu CONTENT "#include <cublas_v2.h>
#include <cusolverDn.h>
#include <cusparse.h>
static_assert(__CUDACC_VER_MAJOR__ == ${major}, \"PyTorch needs version ${major} of the toolkit\");\n")
  execute_process(COMMAND ${nvcc} -ccbin ${host_compiler} -std=c++20 -c probe.cu TIMEOUT 300
                  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE errors)
  if(failed)
    string(REGEX MATCH "(error|fatal)[^\n;]*" error "${errors}")
    set(${result} "${nvcc} cannot be used (${error})" PARENT_SCOPE)
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${nvcc} PARENT_SCOPE)
  set(CMAKE_CUDA_HOST_COMPILER ${host_compiler} PARENT_SCOPE)
endfunction()

find_obstacle_to_cuda(why_no_cuda)
if(NOT why_no_cuda)
  # Later GPUs compile the PTX of sm_90 when they first load it.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "")
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # cuda/CMakeLists.txt names it
  enable_language(CUDA)
elseif(COHORT_BUILD STREQUAL cuda)
  message(FATAL_ERROR "COHORT_BUILD is cuda, but ${why_no_cuda}. CUDACXX names another nvcc.")
else()
  message(STATUS "cohort is built for CPUs only, as ${why_no_cuda}.")
endif()
