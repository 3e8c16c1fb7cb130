#pragma once

#include <cstdint>
#include <vector>

#include "policy/ops/ops.h"
#include "rollout/options.h"
#include "rollout/plan.h"

/// The random numbers with which tokens are sampled. policy::Ops::sample turns them into tokens.
namespace cohort::rollout {

/// A number in [0, 1) that depends on the seed and the token's place alone. So a completion is the
/// same wherever it is sampled, and whatever is sampled beside it.
double uniform(uint64_t seed, const TokenPlace& place);

/// One request for each of the plan's next tokens.
std::vector<policy::SampleRequest> sample_requests(const Plan& plan, const Options& options,
                                                   uint64_t seed);

}  // namespace cohort::rollout
