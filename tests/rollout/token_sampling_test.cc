#include "rollout/token_sampling.h"

#include <gmock/gmock.h>

#include <set>

namespace cohort::rollout {
namespace {

void expect_shares(const Truncation& truncation, const std::vector<double>& expected) {
  constexpr int kDraws = 10'000;
  const std::vector<float> probs = {0.2, 0, 0.5, 0.3};
  std::vector<double> shares(probs.size());
  for (int i = 0; i < kDraws; ++i) {
    shares[draw_token(probs, truncation, (i + 0.5) / kDraws)] += 1.0 / kDraws;
  }
  EXPECT_THAT(shares, testing::Pointwise(testing::DoubleNear(2e-4), expected));
}

TEST(DrawToken, FollowsTheProbabilities) { expect_shares({}, {0.2, 0, 0.5, 0.3}); }

TEST(DrawToken, TruncatesAndRenormalises) {
  expect_shares({.top_k = 1}, {0, 0, 1, 0});
  expect_shares({.top_k = 2}, {0, 0, 0.625, 0.375});
  expect_shares({.top_k = 100}, {0.2, 0, 0.5, 0.3});
  expect_shares({.top_p = 0.75}, {0, 0, 0.625, 0.375});
  expect_shares({.top_p = 1e-9}, {0, 0, 1, 0});
  expect_shares({.min_p = 0.5}, {0, 0, 0.625, 0.375});
  expect_shares({.min_p = 1}, {0, 0, 1, 0});
  expect_shares({.top_k = 2, .top_p = 0.6}, {0, 0, 1, 0});  // top-p sees what top-k left
}

TEST(DrawToken, NeverDrawsAnImpossibleToken) {
  const std::vector<float> probs = {0, 0.3, 0.3, 0};
  EXPECT_EQ(draw_token(probs, {}, 0), 1);
  EXPECT_EQ(draw_token(probs, {}, 1 - 0x1p-53), 2);
}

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
