#pragma once

#include <cstdint>

#include "learner/options.h"

namespace cohort::learner {

/// DeepSpeed's loss scaling, which keeps fp16's small gradients from rounding to 0.
struct LossScaler {
  double scale = 1;
  int64_t hysteresis = 1;   // overflows until the scale is halved
  int64_t clean_steps = 0;  // since the last overflow

  static LossScaler initial(const LossScalerOptions& options);

  /// Moves a dynamic scale on by one step. Throws std::overflow_error if it can fall no further.
  void record(bool overflowed, const LossScalerOptions& options);
};

}  // namespace cohort::learner
