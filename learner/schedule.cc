#include "learner/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cohort::learner {

double learning_rate(const OptimizerOptions& options, int64_t steps_done, int64_t steps) {
  const auto done = static_cast<double>(steps_done);
  const auto total = static_cast<double>(steps);
  const double warmup = options.warmup_steps < 1 ? std::ceil(options.warmup_steps * total)
                                                 : std::floor(options.warmup_steps);
  if (done < warmup) return options.learning_rate * done / warmup;
  if (options.schedule == Schedule::kConstant) return options.learning_rate;
  const double progress = (done - warmup) / std::max(1.0, total - warmup);
  const double left = options.schedule == Schedule::kLinear
                          ? 1 - progress
                          : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return options.learning_rate * std::lerp(options.min_lr_rate, 1.0, left);
}

}  // namespace cohort::learner
