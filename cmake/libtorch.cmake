# Defines the target `libtorch` from the PyTorch of the user's Python environment, and sets
# torch_folder, torch_libraries, torch_version, torch_flavour and torch_cuda_version.
# find_package(Torch) would demand a CUDA toolkit for pip's build, which the CPU path never uses.

# pip's isolated build hides the environment through two variables. uv builds in an environment of
# its own, and leaves the user's as the next on the PATH.
set(unhidden ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE ${Python3_EXECUTABLE})
block(PROPAGATE next_on_path)
  cmake_path(GET Python3_EXECUTABLE PARENT_PATH CMAKE_IGNORE_PATH)
  find_program(next_on_path python3 PATHS ENV PATH NO_DEFAULT_PATH NO_CACHE)
  cmake_path(GET next_on_path PARENT_PATH folder)
  if(NOT EXISTS ${folder}/../pyvenv.cfg AND NOT EXISTS ${folder}/../conda-meta)
    set(next_on_path ${Python3_EXECUTABLE})
  endif()
endblock()
foreach(python Python3_EXECUTABLE unhidden next_on_path)
  execute_process(COMMAND ${${python}} -P ${PROJECT_SOURCE_DIR}/python/cohort/pytorch.py
                  OUTPUT_VARIABLE pytorch RESULT_VARIABLE failed ERROR_QUIET)
  if(NOT failed)
    break()
  endif()
endforeach()
if(failed)
  message(FATAL_ERROR " cohort is built against your PyTorch, but ${Python3_EXECUTABLE} has none.\n"
                      " Install it first:\n   pip install torch\n"
                      " If the isolated build only hides it, as it does one on PYTHONPATH:\n"
                      "   pip install scikit-build-core && pip install --no-build-isolation .\n")
endif()
string(JSON torch_folder GET "${pytorch}" folder)
string(JSON torch_libraries GET "${pytorch}" libraries)
string(JSON torch_version GET "${pytorch}" version)
string(JSON torch_flavour GET "${pytorch}" flavour)
string(JSON torch_cuda_version GET "${pytorch}" cuda)
if(torch_version VERSION_LESS 2.10)
  message(FATAL_ERROR " cohort needs PyTorch 2.10 or later, but ${torch_folder} is ${torch_version}.\n"
                      " Upgrade it first:\n   pip install --upgrade torch\n")
endif()
message(STATUS "Building against PyTorch ${torch_flavour} in ${torch_folder}")

find_library(TORCH_CPU_LIBRARY torch_cpu PATHS ${torch_libraries} NO_DEFAULT_PATH NO_CACHE REQUIRED)
find_library(C10_LIBRARY c10 PATHS ${torch_libraries} NO_DEFAULT_PATH NO_CACHE REQUIRED)
# at::parallel_for is inlined into our code, which must then share LibTorch's OpenMP runtime.
find_library(TORCH_OPENMP_LIBRARY NAMES libgomp.so.1 gomp HINTS ${torch_libraries} NAMES_PER_DIR NO_CACHE)
if(NOT TORCH_OPENMP_LIBRARY)
  set(TORCH_OPENMP_LIBRARY gomp)
endif()

# pip's PyTorch holds other libraries' headers too, and its fmt would hide the one that spdlog needs.
set(torch_headers ${PROJECT_BINARY_DIR}/libtorch)
file(MAKE_DIRECTORY ${torch_headers})
foreach(folder ATen c10 caffe2 torch)
  file(CREATE_LINK ${torch_libraries}/../include/${folder} ${torch_headers}/${folder} SYMBOLIC)
endforeach()

add_library(libtorch INTERFACE IMPORTED)
target_include_directories(libtorch INTERFACE ${torch_headers} ${torch_headers}/torch/csrc/api/include)
target_link_libraries(libtorch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY} ${TORCH_OPENMP_LIBRARY} fmt::fmt)
target_compile_options(libtorch INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
