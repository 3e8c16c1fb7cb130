#pragma once

#include "policy/ops/ops.h"

namespace cohort::policy::gpu {

/// Ops::cached_delta_net in one kernel, for a batch that has Recurrences::steps.
at::Tensor step_delta_net(const at::Tensor& projected, const DeltaNetWeights& weights,
                          const at::Tensor& steps, const RecurrentStates& cache);

}  // namespace cohort::policy::gpu
