#pragma once

#include <span>
#include <vector>

#include "policy/ops/ops.h"
#include "rollout/options.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// Draws a pass's tokens where the distribution lies. On a GPU the host waits once, for the tokens.
/// A token whose entropy is not finite means nothing. The versions are left to the caller.
std::vector<Token> draw_tokens(const policy::Distribution& next, std::span<const Plan::Draw> draws,
                               const Options& options, uint64_t seed);

}  // namespace cohort::rollout
