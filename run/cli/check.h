#pragma once

#include "run/config/config.h"

namespace cohort::run {

/// `cohort check`: loads everything that a run would except the weights, and prints what it finds.
/// Throws for input that `train` would refuse, and for a reward that fails on every completion.
void check(const Config& config);

}  // namespace cohort::run
