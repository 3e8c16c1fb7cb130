#pragma once

#include <optional>
#include <span>
#include <vector>

#include "learner/options.h"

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

/// (reward − mean) / (std + 1e-4) for one group, and 0 for a reward that is unset. The std is the
/// group's, the batch's or left out.
std::vector<double> advantages(std::span<const Reward> rewards,
                               ScaleRewards scale = ScaleRewards::kGroup,
                               const Moments& batch = {});

}  // namespace cohort::learner
