#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "policy/ops/ops.h"

namespace cohort::policy {
namespace {

/// Only autocast lets ATen multiply fp32 activations by a 16-bit matrix.
TEST(ReferenceOps, MultiplyUnderAutocast) {
  const auto generator = at::detail::createCPUGenerator(1);
  for (const Precision precision : {Precision::kBf16Mixed, Precision::kFp16Mixed}) {
    const auto ops = make_ops(Kernels::kReference, precision);
    const at::Tensor input = at::randn({5, 16}, generator);
    const Weight weight{at::randn({7, 16}, generator).to(ops->dtype())};
    const at::Tensor output = ops->linear(input, weight, {}, OperandFormat::kPlain);
    EXPECT_EQ(output.scalar_type(), ops->dtype());
    EXPECT_TRUE(output.equal(input.to(ops->dtype()).mm(weight.value.t())));
    EXPECT_THROW(std::ignore = input.mm(weight.value.t()), c10::Error);  // autocast is off again
  }
}

}  // namespace
}  // namespace cohort::policy
