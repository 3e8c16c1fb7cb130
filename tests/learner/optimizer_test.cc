#include "learner/optimizer.h"

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

namespace cohort::learner {
namespace {

Buffer ones(policy::Kind kind, at::ScalarType master = at::kFloat) {
  return {{kind}, 0, at::ones({1}, at::kBFloat16), at::ones({1}, master), at::ones({1}, master)};
}

TEST(AdamW, UpdatesTooSmallForBf16AddUpOnlyInAnFp32Master) {
  const Unit unit = {ones(policy::Kind::kMatrix), ones(policy::Kind::kMatrix, at::kBFloat16)};
  const AdamW optimizer(std::span(&unit, 1), {.max_grad_norm = 0});
  for (int number = 1; number <= 100; ++number) optimizer.step({number, 1e-5, 1});
  EXPECT_NEAR(unit[0].master.item<float>(), 0.999, 3e-6);
  EXPECT_EQ(unit[1].master.item<float>(), 1);
}

TEST(AdamW, WeightDecaySparesNormsAndBiases) {
  const Unit unit = {ones(policy::Kind::kMatrix), ones(policy::Kind::kVector)};
  for (const Buffer& buffer : unit) buffer.grad.zero_();
  AdamW(std::span(&unit, 1), {.weight_decay = 0.5}).step({1, 0.1, 0});
  EXPECT_FLOAT_EQ(unit[0].master.item<float>(), 0.95);
  EXPECT_EQ(unit[1].master.item<float>(), 1);
}

}  // namespace
}  // namespace cohort::learner
