#include "rollout/token_sampling.h"

#include <gmock/gmock.h>

#include <set>

namespace cohort::rollout {
namespace {

TEST(Uniform, EachSeedGroupMemberAndPositionHasItsOwnNumber) {
  std::set<double> numbers;
  std::array<int, 10> deciles{};
  for (int32_t i = 0; i < 10'000; ++i) {
    const double u = uniform(i % 10, {i / 10 % 10, i / 100 % 10, i / 1000});
    numbers.insert(u);
    ++deciles.at(static_cast<size_t>(u * 10));
  }
  EXPECT_EQ(numbers.size(), 10'000);
  for (const int count : deciles) EXPECT_NEAR(count, 1000, 120);  // four standard deviations
}

}  // namespace
}  // namespace cohort::rollout
