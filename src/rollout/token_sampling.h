#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "rollout/options.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// A number in [0, 1) that depends on the seed and the key alone, so a completion is the same
/// wherever it is sampled and whatever runs beside it.
double uniform(uint64_t seed, const TokenKey& key);

/// Weights in proportion to the probabilities at `factor` times the temperature. At 0 only the
/// first of the likeliest tokens has any.
std::vector<float> temper(std::span<const float> logprobs, double factor);

/// Applies top-k, top-p and min-p in that order, as transformers does, and returns the token at
/// the quantile `u` of what is left.
int32_t draw_token(std::span<const float> probs, const Truncation& truncation, double u);

}  // namespace cohort::rollout
