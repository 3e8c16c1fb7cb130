# Defines the target `libtorch` from CMAKE_PREFIX_PATH, or else from the interpreter's PyTorch.
# find_package(Torch) would demand a CUDA toolkit for pip's build, which the CPU path never uses.
execute_process(
  COMMAND ${Python3_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('platlib'))"
  OUTPUT_VARIABLE site_packages OUTPUT_STRIP_TRAILING_WHITESPACE)

find_library(TORCH_CPU_LIBRARY torch_cpu HINTS ${site_packages}/torch/lib REQUIRED)
get_filename_component(torch_libraries ${TORCH_CPU_LIBRARY} DIRECTORY)
find_library(C10_LIBRARY c10 PATHS ${torch_libraries} NO_DEFAULT_PATH REQUIRED)
find_path(TORCH_INCLUDE_DIR ATen/ATen.h PATHS ${torch_libraries}/../include NO_DEFAULT_PATH REQUIRED)
# at::parallel_for is inlined into our code, which must then share LibTorch's OpenMP runtime.
find_library(TORCH_OPENMP_LIBRARY NAMES libgomp.so.1 gomp HINTS ${torch_libraries} NAMES_PER_DIR)
if(NOT TORCH_OPENMP_LIBRARY)
  set(TORCH_OPENMP_LIBRARY gomp)
endif()

set(torch_api ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
file(GLOB version_headers ${torch_api}/torch/version.h ${TORCH_INCLUDE_DIR}/torch/headeronly/version.h)
foreach(header IN LISTS version_headers)
  file(READ ${header} text)
  if(text MATCHES "TORCH_VERSION_MAJOR ([0-9]+).*TORCH_VERSION_MINOR ([0-9]+)")
    set(torch_version ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
  endif()
endforeach()
if(NOT torch_version VERSION_GREATER_EQUAL 2.10)
  message(FATAL_ERROR "cohort needs LibTorch 2.10 or later, but ${torch_libraries} holds "
                      "${torch_version}. Name another with -DCMAKE_PREFIX_PATH.")
endif()

add_library(libtorch INTERFACE IMPORTED)
target_include_directories(libtorch INTERFACE ${TORCH_INCLUDE_DIR} ${torch_api})
target_link_libraries(libtorch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY} ${TORCH_OPENMP_LIBRARY})
target_compile_options(libtorch INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
