#include "learner/advantages.h"

#include <cmath>

namespace cohort::learner {

Moments moments(std::span<const Reward> rewards) {
  // Welford's update leaves the mean of equal rewards exactly equal to them, as a sum would not.
  double count = 0;
  double mean = 0;
  double squares = 0;
  for (const Reward& reward : rewards) {
    if (!reward) continue;
    const double deviation = *reward - mean;
    mean += deviation / ++count;
    squares += deviation * (*reward - mean);
  }
  Moments result;
  if (count > 0) result.mean = mean;
  if (count > 1) result.std = std::sqrt(squares / (count - 1));
  return result;
}

Reward combine(std::span<const Reward> scores, std::span<const double> weights) {
  Reward total;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (const Reward score = scores[i]) total = total.value_or(0) + (weights[i] * *score);
  }
  return total;
}

std::vector<double> advantages(std::span<const Reward> rewards, ScaleRewards scale,
                               const Moments& batch) {
  const Moments group = moments(rewards);
  const double spread = (scale == ScaleRewards::kBatch ? batch : group).std.value_or(0);
  const double divisor = scale == ScaleRewards::kNone ? 1 : spread + 1e-4;
  std::vector<double> result;
  for (const Reward& reward : rewards) {
    result.push_back(reward && group.mean ? (*reward - *group.mean) / divisor : 0);
  }
  return result;
}

}  // namespace cohort::learner
