#include "policy/ops/host_sampling.h"

#include <gmock/gmock.h>

namespace cohort::policy {
namespace {

void expect_shares(const SamplingFilters& filters, const std::vector<double>& expected) {
  constexpr int kSamples = 10'000;
  const std::vector<float> probs = {0.2, 0, 0.5, 0.3};
  std::vector<double> shares(probs.size());
  for (int i = 0; i < kSamples; ++i) {
    shares[sample_token(probs, filters, (i + 0.5) / kSamples)] += 1.0 / kSamples;
  }
  EXPECT_THAT(shares, testing::Pointwise(testing::DoubleNear(2e-4), expected));
}

TEST(SampleToken, FollowsTheProbabilities) { expect_shares({}, {0.2, 0, 0.5, 0.3}); }

TEST(SampleToken, FiltersAndRenormalises) {
  expect_shares({.top_k = 1}, {0, 0, 1, 0});
  expect_shares({.top_k = 2}, {0, 0, 0.625, 0.375});
  expect_shares({.top_k = 100}, {0.2, 0, 0.5, 0.3});
  expect_shares({.top_p = 0.75}, {0, 0, 0.625, 0.375});
  expect_shares({.top_p = 1e-9}, {0, 0, 1, 0});
  expect_shares({.min_p = 0.5}, {0, 0, 0.625, 0.375});
  expect_shares({.min_p = 1}, {0, 0, 1, 0});
  expect_shares({.top_k = 2, .top_p = 0.6}, {0, 0, 1, 0});  // top-p sees what top-k left
}

TEST(SampleToken, NeverSamplesAnImpossibleToken) {
  const std::vector<float> probs = {0, 0.3, 0.3, 0};
  EXPECT_EQ(sample_token(probs, {}, 0), 1);
  EXPECT_EQ(sample_token(probs, {}, 1 - 0x1p-53), 2);
}

}  // namespace
}  // namespace cohort::policy
