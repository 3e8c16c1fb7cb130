#pragma once

#include "policy/ops/experts.h"

/// The ops of these names, each in one kernel.
namespace cohort::policy::gpu {

/// The shares have no gradient.
ExpertChoices choose_experts(const at::Tensor& logits, int64_t active, bool renormalizes);

Routing route(const at::Tensor& chosen, int64_t experts);

at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights);

}  // namespace cohort::policy::gpu
