#include "learner/loss_scaler.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

namespace cohort::learner {

LossScaler LossScaler::initial(const LossScalerOptions& options) {
  const double dynamic = std::exp2(static_cast<double>(options.initial_scale_power));
  return {options.loss_scale > 0 ? options.loss_scale : dynamic, options.hysteresis};
}

void LossScaler::record(bool overflowed, const LossScalerOptions& options) {
  constexpr double kMaxScale = 0x1p64;  // a gradient of 0 never overflows, however large the scale
  if (!overflowed) {
    if (clean_steps > 0 && clean_steps % options.loss_scale_window == 0) {
      scale = std::min(2 * scale, kMaxScale);
      hysteresis = options.hysteresis;
    }
    ++clean_steps;
    return;
  }
  clean_steps = 0;
  if (hysteresis > 1) {
    --hysteresis;
  } else if (scale > options.min_loss_scale) {
    scale = std::max(scale / 2, options.min_loss_scale);
  } else {
    throw NonFiniteGradients(
        fmt::format("The gradient overflows fp16 even at a loss scale of {}, which is "
                    "precision.min_loss_scale. "
                    "Start a new run in bf16-mixed, perhaps from an export of this one.",
                    scale));
  }
}

}  // namespace cohort::learner
