#pragma once

#include "run/config.h"

namespace cohort::run {

/// Supervises this machine's part of one run, from start to end. Bad input is refused with
/// std::invalid_argument, before anything is written.
void train(Config config, bool fresh);

}  // namespace cohort::run
