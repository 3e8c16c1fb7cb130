#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "learner/optimizer.h"
#include "policy/gpu.h"

namespace cohort::learner {
namespace {

TEST(GpuOffload, AnUpdateOnTheHostHasTheBitsOfACpusUpdate) {
  constexpr int64_t kSize = (1 << 22) + 1000;  // two chunks
  const auto generator = at::detail::createCPUGenerator(1);
  const at::Tensor initial = at::randn({kSize}, generator);
  const at::Tensor grad = at::randn({kSize}, generator);
  const policy::BufferLayout layout{
      policy::ParameterKind::kMatrix, true, {{"weight", {}, {kSize}, 0}}, kSize};
  const auto update_on = [&](at::Device device) {
    const Unit unit = {{layout, 0, initial.to(device, at::kBFloat16), initial.clone(),
                        grad.to(device), policy::Rounding::kDither}};
    const auto ops = make_ops(policy::Kernels::kTuned, policy::Precision::kBf16Mixed, device);
    const AdamW optimizer(*ops, std::span(&unit, 1), {.weight_decay = 0.1});
    EXPECT_TRUE(optimizer.states()[0].exp_avg.is_cpu());
    return std::pair(optimizer.step({1, 1e-3, 5}), unit[0]);
  };
  const auto [expected_sums, expected] = update_on(at::kCPU);
  const auto [sums, buffer] = update_on(policy::gpu::open(0));
  EXPECT_TRUE(buffer.master.equal(expected.master));
  EXPECT_TRUE(buffer.value.cpu().equal(expected.value));
  EXPECT_EQ(sums.attempted, expected_sums.attempted);
  EXPECT_NEAR(sums.visible, expected_sums.visible, 1e-6 * expected_sums.visible);
}

}  // namespace
}  // namespace cohort::learner
