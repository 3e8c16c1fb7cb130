#pragma once

#include <memory>

#include "policy/ops/ops.h"

namespace cohort::policy {

/// cuBLAS, flash attention and the kernels of kernels.h. None of them makes the host wait.
std::shared_ptr<const Ops> make_gpu_ops(Precision precision, at::Device device);

}  // namespace cohort::policy
