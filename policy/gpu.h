#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>

#include "policy/ops/gpu/kernels.h"

/// All that cohort needs from a GPU beyond ATen's ops and c10d. A program links one implementation:
/// cuda/gpu.cc, cuda/absent.cc in a build without CUDA, or the tests' stand-in.
namespace cohort::policy::gpu {

/// The toolkit of this build, such as "CUDA 12.9". It is empty in a build without CUDA.
std::string toolkit();

/// The number of GPUs that this process can see. It is 0 without a driver.
int64_t count();

struct Properties {
  std::string name;
  std::string uuid;    // the same in every process
  int capability = 0;  // the compute capability: 90 is sm_90
  int64_t bytes = 0;   // total memory
};

/// Describes the GPU `index` without allocating any memory on it.
Properties properties(int64_t index);

/// Makes the GPU `index` this thread's current device, which the functions below use.
c10::Device open(int64_t index);

/// The free bytes on the GPU, including those that LibTorch's allocator has cached but is not
/// using.
int64_t free_memory();

/// Returns the allocator's cached memory to the driver, and so to other processes, like
/// torch.cuda.empty_cache(). It waits for the GPU.
void release_memory();

/// Queues the kernel on the current stream, with one team (a thread block) for each row. `width`,
/// the number of elements in a row, decides how many threads a team has: one for each kPack.
void launch(const Kernel& kernel, int64_t rows, int64_t width);

/// Runs `work` once as a warm-up, captures it as a CUDA graph, and returns a function that launches
/// the graph. `work` may neither wait for the GPU nor copy from the host.
///
/// All graphs share one memory pool, so launching one overwrites the results of the others.
/// Destroying one invalidates the others too, since some versions of LibTorch then free cuBLAS's
/// workspace.
std::function<void()> capture(const std::function<void()>& work);

}  // namespace cohort::policy::gpu
