# Defines policy/gpu.h and comm/nccl.h. A program links this, or the tests' stand-in.
if(why_no_cuda)
  add_library(cohort_cuda OBJECT absent.cc)
  target_link_libraries(cohort_cuda PUBLIC libtorch)
  return()
endif()

find_package(CUDAToolkit 12 REQUIRED)
find_library(TORCH_CUDA_LIBRARY torch_cuda PATHS ${torch_libraries} NO_DEFAULT_PATH REQUIRED)
find_library(C10_CUDA_LIBRARY c10_cuda PATHS ${torch_libraries} NO_DEFAULT_PATH REQUIRED)
# pip's PyTorch brings its own NCCL and CUDA runtime, and a process must have only one of each.
file(GLOB from_pip ${torch_folder}/../nvidia/*)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${from_pip} ${torch_libraries}/.. PATH_SUFFIXES include REQUIRED)
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${from_pip} ${torch_libraries}/.. PATH_SUFFIXES lib REQUIRED)
find_library(CUDA_RUNTIME_LIBRARY libcudart.so.${CUDAToolkit_VERSION_MAJOR}
             HINTS ${from_pip} ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib REQUIRED)

add_library(cohort_cuda OBJECT gpu.cc launch.cu nccl.cc)
set_target_properties(cohort_cuda PROPERTIES UNITY_BUILD OFF CUDA_STANDARD 20)
target_include_directories(cohort_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
# Without fused multiply-adds, the kernels round as they do in the tests that run them on the host.
target_compile_options(cohort_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr
  --Werror=cross-execution-space-call --fmad=false --ptxas-options=--warn-on-spills>)
target_link_libraries(cohort_cuda PUBLIC
  libtorch ${TORCH_CUDA_LIBRARY} ${C10_CUDA_LIBRARY} ${NCCL_LIBRARY} ${CUDA_RUNTIME_LIBRARY})
