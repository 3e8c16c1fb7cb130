#pragma once

#include <optional>
#include <span>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// Where a new run starts.
Position first_position(const Config& config);

/// Adds the ranks' reports of one minibatch to `step`, and counts the update. Returns nothing if
/// the gradient is not finite anywhere, and throws std::overflow_error when that has gone on too
/// long.
std::optional<comm::Update> decide_update(std::span<const comm::Trained> by_rank,
                                          const Config& config, Step& step);

/// Adds the ranks' reports of one update to `step`.
void record_update(std::span<const comm::Updated> by_rank, Step& step);

}  // namespace cohort::run
