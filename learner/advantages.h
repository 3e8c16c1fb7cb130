#pragma once

#include <optional>
#include <span>
#include <vector>

#include "learner/options.h"

namespace cohort::learner {

/// A completion's reward or score. It is unset where no reward function gave a number.
using Reward = std::optional<double>;

struct Moments {
  std::optional<double> mean;
  std::optional<double> std;  // with Bessel's correction (n − 1); exactly 0 for equal rewards
};

/// The mean and standard deviation of the rewards that are set.
Moments moments(std::span<const Reward> rewards);

/// The weighted sum of the scores that are set.
Reward combine(std::span<const Reward> scores, std::span<const double> weights);

/// The advantages of one group: (reward − mean) / (std + 1e-4), and 0 for an unset reward. `scale`
/// chooses the group's std, the std in `batch`, or no division.
std::vector<double> advantages(std::span<const Reward> rewards,
                               ScaleRewards scale = ScaleRewards::kGroup,
                               const Moments& batch = {});

/// One group's rewards, by member.
struct GroupRewards {
  std::vector<std::vector<Reward>> scores;  // of each function
  std::vector<Reward> totals;
};

/// The advantages of each group of a batch, by any of the built-in rules in `options`.
std::vector<std::vector<double>> batch_advantages(std::span<const GroupRewards> groups,
                                                  std::span<const double> weights,
                                                  const GrpoOptions& options);

}  // namespace cohort::learner
