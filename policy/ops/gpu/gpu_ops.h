#pragma once

#include <memory>

#include "policy/ops/ops.h"

namespace cohort::policy {

/// The tuned ops for a GPU: cuBLAS, flash attention and cohort's own kernels. Only sampling makes
/// the host wait.
std::shared_ptr<const Ops> make_gpu_ops(Precision precision, at::Device device);

}  // namespace cohort::policy
