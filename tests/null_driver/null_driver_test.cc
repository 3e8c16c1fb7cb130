// The null driver must catch what it is there to catch. It is preloaded into this program.
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include "policy/gpu.h"

namespace cohort::policy {
namespace {

class NullDriver : public testing::Test {
 protected:
  NullDriver() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  at::Tensor values = at::ones({3}, gpu::open(0));
};

TEST_F(NullDriver, TakesWhatAGpuTakes) {
  gpu::capture([&] { values.copy_(values.add(1)); })();
  EXPECT_EQ(values.sum().item<float>(), 0);
}

TEST_F(NullDriver, FailsOnABadLaunch) {
  EXPECT_DEATH(gpu::launch(gpu::SumSquares{}, /*rows=*/int64_t{1} << 31, 1),
               "a bad launch of .*SumSquares");
}

TEST_F(NullDriver, FailsOnAWaitInACapture) {
  EXPECT_DEATH(
      gpu::capture([] { c10::impl::getDeviceGuardImpl(c10::kCUDA)->synchronizeDevice(0); }),
      "Synchronize in a capture");
}

TEST_F(NullDriver, FailsOnACopyWithTheHostInACapture) {
  EXPECT_DEATH(gpu::capture([&] { std::ignore = values.cpu(); }), "a copy with the host");
  EXPECT_DEATH(gpu::capture([&] { values.copy_(at::ones({3}), /*non_blocking=*/true); }),
               "a copy with the host");
}

TEST_F(NullDriver, CrashesADirectRead) {
  const volatile float* pointer = values.data_ptr<float>();
  EXPECT_EXIT(std::ignore = *pointer > 0, testing::KilledBySignal(SIGSEGV), "");
}

}  // namespace
}  // namespace cohort::policy
