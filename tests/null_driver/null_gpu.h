#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

/// A GPU that computes nothing. Preloaded as libcuda.so.1, it takes the place of the CUDA runtime,
/// cuBLAS and NCCL. The real program then runs through LibTorch's real CUDA code: its checks of
/// arguments, its choice of kernels, its allocator and its graph capture. Every result is zero,
/// but for sampled tokens. Those are drawn from the ids 2 to 5, since a learner has less to do for
/// completions that are all equal.
///
/// It aborts on a bad launch, and on a wait or a copy with the host inside a capture. A host that
/// touches the device's memory gets SIGSEGV.
///
/// Variables: NULL_DRIVER_GPUS (1), NULL_DRIVER_GIB (of each, 80), NULL_DRIVER_SM (90), and
/// NULL_DRIVER_LOG, a file to which each process adds a line of JSON at each wait, capture and
/// replay.
namespace cohort::null_driver {

double setting(const char* name, double otherwise);

/// Aborts unless the condition holds.
void require(bool holds, const std::string& fault);

/// The names of the launches that a capture has recorded.
using Graph = std::vector<std::string>;

/// Whichever GPU this process uses.
class NullGpu {
 public:
  static NullGpu& one();

  /// A handle that differs from all others, and points to nothing.
  template <typename Handle>
  void make_handle(Handle* handle) {
    *handle = reinterpret_cast<Handle>(new char);
  }

  [[nodiscard]] bool holds(const void* address) const;
  [[nodiscard]] size_t total_bytes() const { return total_bytes_; }
  [[nodiscard]] size_t free_bytes();
  /// Returns null if there is no room.
  void* allocate(int index, size_t bytes);
  void free(void* block);

  void name_kernel(const void* kernel, const char* name);
  void launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream);
  /// Counts a kernel, a copy or a library's call, or records it if this thread is capturing.
  void launch(const std::string& name, cudaStream_t stream);
  void copy(void* to, const void* from, size_t bytes, cudaStream_t stream);
  void wait(const std::string& call);

  static void begin_capture(cudaStream_t stream);
  /// The graph that this thread is capturing on the stream, or null.
  static Graph* capture_on(cudaStream_t stream);
  Graph* end_capture();
  void replay();

 private:
  NullGpu();
  void log(const char* event, const Graph& graph = {});

  std::recursive_mutex mutex_;
  int index_ = 0;
  char* addresses_;
  size_t next_address_ = 0;
  size_t total_bytes_;
  size_t used_bytes_ = 0;
  size_t peak_bytes_ = 0;
  std::map<void*, size_t> blocks_;
  std::map<const void*, const char*> kernel_names_;
  int64_t launches_ = 0;  // outside graphs
  int64_t allocations_ = 0;
  size_t bytes_to_host_ = 0;
  bool has_just_sampled_ = false;
  std::minstd_rand random_;
};

}  // namespace cohort::null_driver
