#pragma once

#include <cuda_runtime_api.h>

#include "policy/ops/gpu/kernels.h"

namespace cohort::policy::gpu {

/// Launches the kernel on `stream`, with one thread block for each row of `width` elements.
void launch_on(cudaStream_t stream, const Kernel& kernel, int64_t rows, int64_t width);

}  // namespace cohort::policy::gpu
