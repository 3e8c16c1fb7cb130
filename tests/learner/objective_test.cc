#include "learner/loss_terms.h"

#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>

namespace cohort::learner {
namespace {

struct Token {
  double log_ratio = 0;
  double advantage = 1;
  double sampler_gap = 0;
  double reference_gap = 0;
};

struct Result {
  double loss;
  double grad;
  bool clipped;
};

Result differentiate(const Token& token, const GrpoOptions& options) {
  const auto tensor = [](double value) { return at::tensor(value); };
  const at::Tensor logprob = tensor(token.log_ratio).requires_grad_();
  const TokenLosses losses = Objective({options}).token_losses(
      {logprob,
       tensor(0),
       tensor(-token.sampler_gap),
       tensor(token.advantage),
       at::tensor(int64_t{0}),
       {{Column::kReferenceLogprobs, tensor(token.log_ratio + token.reference_gap)}}});
  losses.loss.sum().backward();
  return {losses.loss.item<double>(), logprob.grad().item<double>(),
          losses.metrics[0].item<bool>()};
}

TEST(Loss, OnPolicyIsMinusTheAdvantage) {
  const Result result = differentiate({.advantage = 3}, {});
  EXPECT_EQ(result.loss, -3);
  EXPECT_EQ(result.grad, -3);
  EXPECT_FALSE(result.clipped);
}

TEST(Loss, ClipsOnlyTheSideThatGains) {
  const GrpoOptions options{.epsilon = 0.2, .epsilon_high = 0.28};
  const Result high = differentiate({std::log(1.5), 1}, options);
  EXPECT_DOUBLE_EQ(high.loss, -1.28);
  EXPECT_EQ(high.grad, 0);
  EXPECT_TRUE(high.clipped);
  EXPECT_DOUBLE_EQ(differentiate({std::log(0.5), -1}, options).loss, 0.8);
  EXPECT_DOUBLE_EQ(differentiate({std::log(1.5), -1}, options).grad, 1.5);
  EXPECT_DOUBLE_EQ(differentiate({std::log(0.5), 1}, options).grad, -0.5);
}

TEST(Loss, CorrectsForTheSamplerUpToThree) {
  EXPECT_DOUBLE_EQ(differentiate({.sampler_gap = std::log(2)}, {}).grad, -2);
  EXPECT_DOUBLE_EQ(differentiate({.sampler_gap = 5}, {}).grad, -3);
}

TEST(Loss, EachCorrectionWeighsTokensOrWholeCompletions) {
  // Two completions, whose ratios are 2 × 4 and 0.5 × 5.
  const at::Tensor zeros = at::tensor({0.0, 0.0, 0.0, 0.0});
  const LossInputs inputs{zeros, zeros, at::tensor({2.0, 4.0, 0.5, 5.0}).log().neg(), zeros.sub(1),
                          at::tensor({0, 0, 2, 2}).to(at::kLong)};
  using enum Correction;
  for (const auto& [kind, weights] :
       std::map<Correction, std::vector<double>>{{kTokenTruncate, {2, 3, 0.5, 3}},
                                                 {kTokenMask, {2, 0, 0.5, 0}},
                                                 {kSequenceTruncate, {3, 3, 2.5, 2.5}},
                                                 {kSequenceMask, {0, 0, 2.5, 2.5}},
                                                 {kNone, {1, 1, 1, 1}}}) {
    const Objective objective({.grpo = {.correction = kind}});
    EXPECT_TRUE(objective.token_losses(inputs).loss.allclose(at::tensor(weights)));
  }
}

TEST(Loss, ACorrectionHasALowerLimitToo) {
  const Token unlikely{.sampler_gap = std::log(0.25)};
  EXPECT_DOUBLE_EQ(differentiate(unlikely, {.correction_min = 0.2}).grad, -0.25);
  EXPECT_DOUBLE_EQ(differentiate(unlikely, {.correction_min = 0.5}).grad, -0.5);
  EXPECT_EQ(
      differentiate(unlikely, {.correction = Correction::kTokenMask, .correction_min = 0.5}).grad,
      0);
}

TEST(Loss, KlWithAndWithoutBiasCorrection) {
  const Token token{.advantage = 0, .reference_gap = 0.5};
  const Result plain = differentiate(token, {.beta = 2, .use_bias_correction_kl = false});
  EXPECT_NEAR(plain.loss, 2 * (std::exp(0.5) - 1.5), 1e-12);
  EXPECT_NEAR(plain.grad, 2 * (1 - std::exp(0.5)), 1e-12);
  EXPECT_NEAR(differentiate(token, {.beta = 2}).grad, 2 * -0.5, 1e-12);
}

TEST(Loss, IsFiniteInFp32AtLogRatiosOf100) {
  for (int signs = 0; signs < 16; ++signs) {
    const auto sign = [&](int bit) { return (signs >> bit & 1) != 0 ? 1.0 : -1.0; };
    const Result result =
        differentiate({100 * sign(0), sign(1), 100 * sign(2), 100 * sign(3)}, {.beta = 0.1});
    EXPECT_TRUE(std::isfinite(static_cast<float>(result.loss)));
    EXPECT_TRUE(std::isfinite(static_cast<float>(result.grad)));
  }
}

}  // namespace
}  // namespace cohort::learner
