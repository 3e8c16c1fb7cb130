#include "learner/optimizer.h"

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

namespace cohort::learner {
namespace {

Buffer ones(policy::Kind kind) {
  return {{kind}, at::ones({1}, at::kBFloat16), at::ones({1}), at::ones({1})};
}

TEST(AdamW, UpdatesTooSmallForBf16AddUpInTheMaster) {
  const std::vector buffers = {ones(policy::Kind::kMatrix)};
  AdamW optimizer(buffers, {.max_grad_norm = 0});
  for (int step = 0; step < 100; ++step) optimizer.step(1e-5, 1);
  EXPECT_NEAR(buffers[0].master.item<float>(), 0.999, 3e-6);
}

TEST(AdamW, WeightDecaySparesNormsAndBiases) {
  const std::vector buffers = {ones(policy::Kind::kMatrix), ones(policy::Kind::kVector)};
  for (const Buffer& buffer : buffers) buffer.grad.zero_();
  AdamW(buffers, {.weight_decay = 0.5}).step(0.1, 0);
  EXPECT_FLOAT_EQ(buffers[0].master.item<float>(), 0.95);
  EXPECT_EQ(buffers[1].master.item<float>(), 1);
}

}  // namespace
}  // namespace cohort::learner
