#pragma once

#include "run/config.h"

namespace cohort::run {

/// `cohort check`: loads all that a run would but the weights, and prints what it finds. It throws
/// where a run would refuse, and for a reward that fails.
void check(const Config& config);

}  // namespace cohort::run
