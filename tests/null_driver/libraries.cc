// The calls of cuBLAS and NCCL whose effects LibTorch depends on, or that count as a launch. Each
// declares only its first parameters, up to the last that it reads.
#include <algorithm>

#include "null_driver/null_gpu.h"

using cohort::null_driver::NullGpu;

namespace {

thread_local cudaStream_t cublas_stream;

int launch_cublas(const char* call) {
  NullGpu::one().launch(call, cublas_stream);
  return 0;
}

int make_handle(void** handle) {
  NullGpu::one().make_handle(handle);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cublasCreate_v2(void** handle) { return make_handle(handle); }
size_t cublasLtGetVersion() { return size_t{10} * CUDART_VERSION; }

int cublasSetStream_v2(void* /*handle*/, cudaStream_t stream) {
  cublas_stream = stream;
  return 0;
}

int cublasGemmEx(void* /*handle*/, int transposes_a, int transposes_b, int m, int n, int k,
                 const void* /*alpha*/, const void* a, int /*a_type*/, int a_stride, const void* b,
                 int /*b_type*/, int b_stride, const void* /*beta*/, void* c, int /*c_type*/,
                 int c_stride) {
  const NullGpu& gpu = NullGpu::one();
  cohort::null_driver::require(a_stride >= std::max(1, transposes_a != 0 ? k : m) &&
                                   b_stride >= std::max(1, transposes_b != 0 ? n : k) &&
                                   c_stride >= std::max(1, m) && gpu.holds(a) && gpu.holds(b) &&
                                   gpu.holds(c),
                               "a bad launch of cublasGemmEx");
  return launch_cublas(__func__);
}

int cublasGemmStridedBatchedEx() { return launch_cublas(__func__); }
int cublasSgemm_v2() { return launch_cublas(__func__); }
int cublasSgemmStridedBatched() { return launch_cublas(__func__); }
int cublasStrsm_v2() { return launch_cublas(__func__); }
int cublasStrsmBatched() { return launch_cublas(__func__); }
int cublasLtMatmul() { return launch_cublas(__func__); }

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*operation*/, void* /*a*/, void* /*b*/,
                                   void* /*c*/, void* /*d*/, void* /*preference*/, int /*wanted*/,
                                   void* /*results*/, int* found) {
  *found = 1;
  return 0;
}

int ncclCommInitRankConfig(void** communicator) { return make_handle(communicator); }

int ncclCommGetAsyncError(void* /*communicator*/, int* error) {
  *error = 0;
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
