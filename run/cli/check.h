#pragma once

#include "run/config/config.h"

namespace cohort::run {

/// `cohort check`: loads everything that a run would except the weights, and prints what it finds.
/// Throws for input that `train` would refuse, and for a reward that fails on every completion.
/// The rewards get the user's `completions`, or without any, two that are made up.
void check(const Config& config, const std::vector<std::string>& completions);

}  // namespace cohort::run
