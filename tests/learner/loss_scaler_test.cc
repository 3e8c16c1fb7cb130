#include "learner/loss_scaler.h"

#include <gtest/gtest.h>

#include <fmt/format.h>

namespace cohort::learner {
namespace {

TEST(LossScaler, FollowsDeepSpeedsTrace) {
  const LossScalerOptions options{
      .initial_scale_power = 4, .loss_scale_window = 2, .hysteresis = 2};
  LossScaler scaler = LossScaler::initial(options);
  std::string trace;
  for (const char step : std::string("X.XX.....XX")) {
    scaler.record(step == 'X', options);
    trace += fmt::format("{}/{} ", scaler.scale, scaler.hysteresis);
  }
  EXPECT_EQ(trace, "16/1 16/1 8/1 4/1 4/1 4/1 8/2 8/2 16/2 16/1 8/1 ");
}

TEST(LossScaler, FailsOnlyWhenItIsAtTheMinimumAlready) {
  const LossScalerOptions options{.initial_scale_power = 2, .hysteresis = 1, .min_loss_scale = 3};
  LossScaler scaler = LossScaler::initial(options);
  scaler.record(true, options);
  EXPECT_EQ(scaler.scale, 3);
  EXPECT_THROW(scaler.record(true, options), std::runtime_error);
}

}  // namespace
}  // namespace cohort::learner
