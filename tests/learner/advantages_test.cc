#include "learner/advantages.h"

#include <gmock/gmock.h>

namespace cohort::learner {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using Rewards = std::vector<Reward>;

TEST(Advantages, AreExactlyZeroForEqualRewards) {
  for (const double reward : {0.35, 0.1, -1e9 / 3}) {
    for (const size_t size : {2, 7, 8}) EXPECT_THAT(advantages(Rewards(size, reward)), Each(0.0));
  }
}

TEST(Advantages, UseTheSampleDeviation) {
  Rewards rewards(8, 0.35);
  rewards[7] = 0.95;
  EXPECT_NEAR(advantages(rewards)[0], -0.353, 1e-3);
  EXPECT_NEAR(advantages(rewards)[7], 2.474, 1e-3);
}

TEST(Advantages, LeaveUnscoredCompletionsOut) {
  EXPECT_THAT(advantages(Rewards{-1, -2, {}}),
              ElementsAre(DoubleNear(0.707, 1e-3), DoubleNear(-0.707, 1e-3), 0));
  EXPECT_THAT(advantages(Rewards{3, {}}), Each(0.0));
  EXPECT_THAT(advantages(Rewards(2)), Each(0.0));
}

TEST(Combine, WeighsTheScoresThatAreSet) {
  const std::vector<double> weights = {2, 10, -1};
  EXPECT_EQ(combine(Rewards{1, {}, 5}, weights), -3);
  EXPECT_EQ(combine(Rewards(3), weights), std::nullopt);
}

}  // namespace
}  // namespace cohort::learner
