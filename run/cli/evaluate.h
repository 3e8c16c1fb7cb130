#pragma once

#include "run/config/config.h"

namespace cohort::run {

/// `cohort eval`: scores model.path on data.eval, and prints one JSON object. It writes no file.
void evaluate(const Config& requested);

}  // namespace cohort::run
