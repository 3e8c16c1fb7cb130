#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string>

#include "policy/ops/gpu/kernels.h"

/// All that cohort asks of a GPU beyond ATen's ops and c10d. A program links one definition:
/// src/cuda's, that of a build without CUDA, or the tests' stand-in.
namespace cohort::policy::gpu {

/// Such as "CUDA 12.9". It is empty in a build without.
std::string toolkit();

/// Of those that this process can see. It is 0 without a driver.
int64_t count();

struct Properties {
  std::string name;
  std::string uuid;    // the same in every process
  int capability = 0;  // 90 is sm_90
  int64_t bytes = 0;
};

/// It takes no memory on the GPU.
Properties properties(int64_t index);

/// Makes it this thread's GPU, which the functions below use.
c10::Device open(int64_t index);

/// With what LibTorch's allocator holds unused.
int64_t free_memory();

/// Gives what the allocator holds unused back to the driver, and so to other processes. It waits.
void release_memory();

/// Queues the kernel on the current stream, with one team for each row. `width` sizes the teams.
void launch(const Kernel& kernel, int64_t rows, int64_t width);

/// Runs `work` once, records it, and returns a function that queues the record. `work` may neither
/// wait for the GPU nor copy from the host. Records share their memory, so a replay spoils the
/// results of the others. Destroying one spoils the others too, since some versions of LibTorch
/// then free cuBLAS's workspace.
std::function<void()> capture(const std::function<void()>& work);

}  // namespace cohort::policy::gpu
