// The stand-in must catch what it is there to catch.
#include "stand_in/stand_in.h"

#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include "policy/gpu.h"
#include "policy/ops/ops.h"
#include "policy/upload.h"

namespace cohort::stand_in {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(StandIn, RefusesMixedOperands) {
  const at::Tensor matrix = at::ones({2, 2}, kDevice);
  EXPECT_THAT([&] { return matrix.mm(at::ones({2, 2})); },
              ThrowsMessage<c10::Error>(HasSubstr("different devices")));
  EXPECT_EQ(matrix.mm(matrix).sum().item<float>(), 8);
}

TEST(StandIn, CrashesADirectRead) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const at::Tensor values = at::ones({1}, kDevice);
  const volatile float* pointer = values.data_ptr<float>();
  EXPECT_EXIT(std::ignore = *pointer > 0, testing::KilledBySignal(SIGSEGV), "");
}

TEST(StandIn, RefusesTheHostsWaitsInACapture) {
  const at::Tensor values = policy::upload(at::ones({3}), kDevice);
  for (const auto& wait : std::vector<std::function<void()>>{
           [&] { std::ignore = values.cpu(); }, [&] { std::ignore = values[0].item<float>(); },
           [&] { std::ignore = values.nonzero(); },
           [] { std::ignore = at::ones({3}).to(kDevice); }}) {
    EXPECT_THAT([&] { policy::gpu::capture(wait); },
                ThrowsMessage<c10::Error>(HasSubstr("during a capture")));
  }
}

TEST(StandIn, AGraphReadsTheAddressesThatItCaptured) {
  at::Tensor input = at::ones({3}, kDevice);
  const at::Tensor captured = input;
  at::Tensor output;
  const auto launch = policy::gpu::capture([&] { output = input.mul(2).add(1); });
  input.fill_(2);
  input = input.mul(100);
  launch();
  EXPECT_EQ(output.sum().item<float>(), 15);
}

TEST(StandIn, AGraphWithAStaleAddressFails) {
  const auto ops = policy::make_ops(policy::Kernels::kTuned, policy::Precision::kFp32, kDevice);
  at::Tensor input = at::ones({1, 2}, kDevice);
  at::Tensor total = at::ones({1, 1}, kDevice);
  at::Tensor output;
  const auto launch = policy::gpu::capture([&] {
    output = ops->glu(input, policy::Activation::kSilu);
    total.fill_(1);
  });
  input = input.clone();
  launch();
  EXPECT_TRUE(output.isnan().item<bool>());
  total = total.clone();
  EXPECT_THAT(launch, ThrowsMessage<c10::Error>(HasSubstr("memory that was freed")));
}

}  // namespace
}  // namespace cohort::stand_in
