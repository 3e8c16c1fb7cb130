#include "policy/rounding.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include "policy/dither_oracle.h"

namespace cohort::policy {
namespace {

class DitherTest : public testing::TestWithParam<at::ScalarType> {
 protected:
  static Dither dither_of(std::string_view name) {
    return dither_for(Rounding::kDither, GetParam(), name);
  }

  static at::Tensor rounded(const at::Tensor& masters, std::string_view name = "weight") {
    at::Tensor values = at::empty(masters.sizes(), GetParam());
    round_masters(masters, dither_of(name), values);
    return values;
  }

  static at::Tensor all_values() {
    return at::arange(-32'768, 32'768).to(at::kShort).view(GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(All, DitherTest, testing::Values(at::kBFloat16, at::kHalf));

TEST_P(DitherTest, EveryValueOnTheGridKeepsItsBits) {
  const at::Tensor values =
      all_values().masked_select(all_values().isnan().logical_not()).repeat(8);
  EXPECT_TRUE(rounded(values.to(at::kFloat)).view(at::kShort).equal(values.view(at::kShort)));
}

TEST_P(DitherTest, ANaNOfAnyPayloadStaysOne) {
  const at::Tensor bits = at::tensor({0x7F800001, 0x7FFFFFFF, -0x7FFFFF, -1}).repeat(100);
  EXPECT_TRUE(rounded(bits.view(at::kFloat)).isnan().all().item<bool>());
}

TEST_P(DitherTest, AgreesWithItsDefinitionOverTheWholeRange) {
  const int32_t largest = GetParam() == at::kHalf ? 0x477FE000 : 0x7F7F0000;
  const at::Tensor sizes = at::arange(0, largest, 1009, at::kInt).view(at::kFloat);
  for (const at::Tensor& masters : {sizes, sizes.neg()}) {
    EXPECT_TRUE(
        rounded(masters).equal(dither_in_fp64(masters, GetParam(), dither_of("weight").place)));
  }
}

TEST_P(DitherTest, HasNoBiasAndNoPatternThatRowsOrParametersShare) {
  for (const double low : {0.0, 0x1p-17, 1.0, -3.0}) {
    const at::Tensor value = at::full({1}, low, GetParam());
    const double gap = value.view(at::kShort).add(1).view(GetParam()).item<double>() - low;
    const at::Tensor masters = at::full({512, 512}, low + (gap / 4), at::kFloat);
    const at::Tensor ups = rounded(masters).ne(low).to(at::kDouble);
    const auto mean = [](const at::Tensor& all) { return all.mean().item<double>(); };
    EXPECT_NEAR(mean(ups), 0.25, 0.004);  // five standard errors
    for (const at::Tensor& others :
         {ups.roll(1, 0), ups.roll(1, 1), rounded(masters, "other").ne(low)}) {
      EXPECT_NEAR(mean(ups.mul(others)), 0.25 * 0.25, 0.003);
    }
  }
}

}  // namespace
}  // namespace cohort::policy
