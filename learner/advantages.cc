#include "learner/advantages.h"

#include <algorithm>
#include <cmath>

namespace cohort::learner {
namespace {

/// The weighted sums of a group's scores, after each function's are normalised within the group.
std::vector<Reward> sums_of_normalized(const GroupRewards& group, std::span<const double> weights) {
  std::vector<Reward> sums(group.totals.size());
  for (size_t function = 0; function < weights.size(); ++function) {
    std::vector<Reward> scores(sums.size());
    for (size_t member = 0; member < sums.size(); ++member) {
      if (group.totals[member]) scores[member] = group.scores[member][function];
    }
    const std::vector<double> normalized = advantages(scores);
    for (size_t member = 0; member < sums.size(); ++member) {
      if (scores[member])
        sums[member] = sums[member].value_or(0) + (weights[function] * normalized[member]);
    }
  }
  return sums;
}

}  // namespace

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

std::vector<std::vector<double>> batch_advantages(std::span<const GroupRewards> groups,
                                                  std::span<const double> weights,
                                                  const GrpoOptions& options) {
  const bool normalizes_first =
      options.multi_objective_aggregation == Aggregation::kNormalizeThenSum;
  std::vector<std::vector<Reward>> rewards;
  std::vector<Reward> all;
  for (const GroupRewards& group : groups) {
    rewards.push_back(normalizes_first ? sums_of_normalized(group, weights) : group.totals);
    all.insert(all.end(), rewards.back().begin(), rewards.back().end());
  }
  // Normalised sums have a mean of 0 in every group, so its mean is the batch's too.
  const ScaleRewards scale = normalizes_first ? ScaleRewards::kBatch : options.scale_rewards;
  const Moments of_batch = moments(all);
  std::vector<std::vector<double>> result;
  for (const std::vector<Reward>& of_group : rewards) {
    result.push_back(advantages(of_group, scale, of_batch));
    // A reward less the mean of the n − 1 others is n / (n − 1) times its distance from the mean.
    const auto count = static_cast<double>(
        std::ranges::count_if(of_group, [](const Reward& reward) { return reward.has_value(); }));
    if (std::get<Baseline>(options.advantage) != Baseline::kLeaveOneOut || count < 2) continue;
    for (double& advantage : result.back()) advantage *= count / (count - 1);
  }
  return result;
}

}  // namespace cohort::learner
