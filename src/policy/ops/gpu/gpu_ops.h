#pragma once

#include <memory>

#include "policy/ops/ops.h"

namespace cohort::policy::gpu {

/// cuBLAS, flash attention and the kernels of kernels.h. None of them makes the host wait.
std::shared_ptr<const Ops> make_ops(Precision precision, at::Device device);

}  // namespace cohort::policy::gpu
