#pragma once

#include <optional>
#include <span>
#include <vector>

namespace cohort::learner {

/// Unset where no function gave a number.
using Reward = std::optional<double>;

struct Moments {
  std::optional<double> mean;
  std::optional<double> std;  // the sample's (n − 1), and exactly 0 for equal rewards
};

/// Of the rewards that are set.
Moments moments(std::span<const Reward> rewards);

/// The weighted sum of the scores that are set.
Reward combine(std::span<const Reward> scores, std::span<const double> weights);

/// (reward − mean) / (std + 1e-4) within one group, and 0 for a reward that is unset.
std::vector<double> advantages(std::span<const Reward> rewards);

}  // namespace cohort::learner
