#pragma once

#include <cstdint>

#include "learner/options.h"

namespace cohort::learner {

/// The learning rate of the step that follows `steps_done` earlier ones, in a run of `steps`. As in
/// transformers, a warm-up starts from 0. The steps may as well be updates.
double learning_rate(const OptimizerOptions& options, int64_t steps_done, int64_t steps);

}  // namespace cohort::learner
