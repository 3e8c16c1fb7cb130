#pragma once

#include <cstdint>
#include <stdexcept>

#include "learner/options.h"

namespace cohort::learner {

/// Thrown when the gradients stay non-finite. The last weights are intact and are saved, but a
/// resume would fail in the same way.
struct NonFiniteGradients : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// DeepSpeed's loss scaling, which keeps fp16's small gradients from rounding to 0.
struct LossScaler {
  double scale = 1;
  int64_t hysteresis = 1;   // overflows until the scale is halved
  int64_t clean_steps = 0;  // updates since the last overflow

  static LossScaler initial(const LossScalerOptions& options);

  /// Updates a dynamic scale after each gradient. Throws NonFiniteGradients if the scale would have
  /// to fall below its minimum.
  void record(bool overflowed, const LossScalerOptions& options);
};

}  // namespace cohort::learner
