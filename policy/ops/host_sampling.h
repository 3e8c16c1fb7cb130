#pragma once

#include <span>
#include <vector>

#include "policy/ops/ops.h"

/// Sampling on the CPU, which the reference ops and the tuned CPU ops share.
namespace cohort::policy {

/// Applies top-k, top-p and min-p in that order, as transformers does, and returns the token at
/// the quantile `u` of what is left. The probabilities need not add up to 1.
int32_t sample_token(std::span<const float> probs, const SamplingFilters& filters, double u);

/// Samples one token for each request. The distribution's tensors must be contiguous, on the host.
std::vector<SampledToken> sample_on_host(const Distribution& next,
                                         std::span<const SampleRequest> requests,
                                         const SamplingFilters& filters);

}  // namespace cohort::policy
