#include "policy/ops/fp8.h"

#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <cmath>

namespace cohort::policy {
namespace {

at::Tensor matrix(const std::vector<float>& values) {
  return at::tensor(values).view({2, -1}).to(at::kBFloat16);
}

TEST(Fp8, EachRowHasItsOwnPowerOfTwoScale) {
  // Scales of 128, 1 / 4 and any for the zeros. e4m3 has four significant bits, and none below 2⁻⁹.
  const at::Tensor values = matrix({3, 1.1, 0.001, 0, 1000, 1.1, 0.001, -17});
  const at::Tensor expected = matrix({3, 1.125, 0.0009765625, 0, 1024, 1.125, 0, -16});
  EXPECT_TRUE(fp8::rounded(values, 1).equal(expected));
  EXPECT_TRUE(fp8::rounded(values.t(), 0).equal(expected.t()));
  EXPECT_TRUE(fp8::rounded(matrix({0, 0}), 1).equal(matrix({0, 0})));
}

TEST(Fp8, AnInfinityDoesNotSaturateIntoANumber) {
  const at::Tensor rounded = fp8::rounded(matrix({INFINITY, 1, 2, 1}), 1);
  EXPECT_TRUE(rounded[0][0].isnan().item<bool>());
  EXPECT_EQ(rounded[1][0].item<float>(), 2);
}

}  // namespace
}  // namespace cohort::policy
