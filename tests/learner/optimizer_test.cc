#include "learner/optimizer.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

namespace cohort::learner {
namespace {

Buffer ones(policy::ParameterKind kind, at::ScalarType master = at::kFloat) {
  const policy::BufferLayout layout{kind, true, {{"weight", {}, {1}, 0}}, 1};
  return {layout, 0, at::ones({1}, at::kBFloat16), at::ones({1}, master), at::ones({1}, master)};
}

class AdamWTest : public testing::TestWithParam<policy::Kernels> {
 protected:
  [[nodiscard]] AdamW optimizer_of(const Unit& unit, const OptimizerOptions& options) const {
    return {*ops_, std::span(&unit, 1), options};
  }

 private:
  std::shared_ptr<const policy::Ops> ops_ = make_ops(GetParam(), policy::Precision::kBf16Mixed);
};

INSTANTIATE_TEST_SUITE_P(All, AdamWTest,
                         testing::Values(policy::Kernels::kTuned, policy::Kernels::kReference));

TEST_P(AdamWTest, UpdatesTooSmallForBf16AddUpOnlyInAnFp32Master) {
  const Unit unit = {ones(policy::ParameterKind::kMatrix),
                     ones(policy::ParameterKind::kMatrix, at::kBFloat16)};
  const AdamW optimizer = optimizer_of(unit, {.max_grad_norm = 0});
  for (int number = 1; number <= 100; ++number) {
    const comm::Updated counts = optimizer.step({number, 1e-5, 1});
    EXPECT_EQ(counts.attempted, 2);
    EXPECT_EQ(counts.lost, 1);
  }
  EXPECT_NEAR(unit[0].master.item<float>(), 0.999, 3e-6);
  EXPECT_EQ(unit[1].master.item<float>(), 1);
}

TEST(TunedAdamW, IdleMomentsDecayToZeroWithoutTurningSubnormal) {
  const Unit unit = {ones(policy::ParameterKind::kMatrix)};
  const auto ops = make_ops(policy::Kernels::kTuned, policy::Precision::kBf16Mixed);
  const AdamW optimizer(*ops, std::span(&unit, 1), {.betas = {0.9, 0.9}});
  const AdamW::State& state = optimizer.states()[0];
  for (int number = 1; number <= 1000; ++number) {
    std::ignore = optimizer.step({number, 1e-5, 1});
    unit[0].grad.zero_();
    for (const at::Tensor& moment : {state.exp_avg, state.exp_avg_sq})
      ASSERT_NE(std::fpclassify(moment.item<float>()), FP_SUBNORMAL) << number;
  }
  EXPECT_LT(state.exp_avg.item<float>(), 1e-36);
}

TEST_P(AdamWTest, DitheredValuesFollowSmallUpdatesWhichTheNearestHide) {
  constexpr int64_t kSize = 1 << 20;
  const auto generator = at::detail::createCPUGenerator(1);
  const at::Tensor stored = at::randn({kSize}, generator).mul(0.05).to(at::kBFloat16);
  const policy::BufferLayout layout{
      policy::ParameterKind::kMatrix, true, {{"weight", {}, {kSize}, 0}}, kSize};
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    for (const auto rounding : {policy::Rounding::kDither, policy::Rounding::kNearest}) {
      const Unit unit = {{layout, 0, stored.to(dtype).clone(), stored.to(at::kFloat),
                          at::randn({kSize}, generator), rounding}};
      const AdamW optimizer = optimizer_of(unit, {.max_grad_norm = 0});
      double visible = 0;
      double moved = 0;
      for (int number = 1; number <= 3; ++number) {
        const comm::Updated sums = optimizer.step({number, 2e-6, 1});
        visible += sums.visible;
        moved += sums.moved;
      }
      const at::Tensor movement = unit[0].master.to(at::kDouble).sub(stored);
      const at::Tensor shown = unit[0].value.to(at::kDouble).sub(stored);
      const auto share = shown.dot(movement).div(movement.dot(movement)).item<double>();
      EXPECT_NEAR(visible / moved, share, 0.01);
      if (rounding == policy::Rounding::kDither) {
        EXPECT_NEAR(share, 1, 0.1);
      } else {
        EXPECT_LT(share, dtype == at::kHalf ? 0.5 : 0.1);
      }
    }
  }
}

TEST_P(AdamWTest, WeightDecaySparesNormsAndBiases) {
  const Unit unit = {ones(policy::ParameterKind::kMatrix), ones(policy::ParameterKind::kVector)};
  for (const Buffer& buffer : unit) buffer.grad.zero_();
  EXPECT_EQ(optimizer_of(unit, {.weight_decay = 0.5}).step({1, 0.1, 0}).attempted, 1);
  EXPECT_FLOAT_EQ(unit[0].master.item<float>(), 0.95);
  EXPECT_EQ(unit[1].master.item<float>(), 1);
}

TEST_P(AdamWTest, ALearningRateOfZeroLosesNothing) {
  const Unit unit = {ones(policy::ParameterKind::kMatrix)};
  const comm::Updated counts = optimizer_of(unit, {}).step({1, 0, 1});
  EXPECT_EQ(counts.attempted, 0);
  EXPECT_EQ(counts.lost, 0);
}

}  // namespace
}  // namespace cohort::learner
