#pragma once

#include <cuda_runtime_api.h>

#include "policy/ops/gpu/kernels.h"

namespace cohort::policy::gpu {

void launch_on(cudaStream_t stream, const Kernel& kernel, int64_t rows, int64_t width);

}  // namespace cohort::policy::gpu
