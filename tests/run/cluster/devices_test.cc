#include "run/cluster/devices.h"

#include <gmock/gmock.h>

#include <fmt/format.h>

#include "base/errors.h"

namespace cohort::run {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// Each process's GPU, and after a slash how many share it.
std::string seats(Device setting, int64_t ranks, int64_t workers, int64_t gpus) {
  std::string text;
  for (int64_t place = 0; place < ranks + workers; ++place) {
    const auto [index, processes] =
        share_gpus(setting, {.ranks = ranks, .workers = workers, .local_index = place}, gpus);
    text += fmt::format("{}/{} ", index, processes);
  }
  return text;
}

TEST(ShareGpus, EachProcessHasItsOwnWhereThereAreEnough) {
  for (const Device setting : {Device::kAuto, Device::kCuda})
    EXPECT_EQ(seats(setting, 2, 2, 8), "0/1 1/1 2/1 3/1 ");
}

TEST(ShareGpus, WorkersShareWithEachOtherBeforeTheyShareWithRanks) {
  EXPECT_EQ(seats(Device::kCuda, 2, 3, 4), "0/1 1/1 2/2 3/1 2/2 ");
  EXPECT_EQ(seats(Device::kCuda, 2, 3, 2), "0/3 1/2 0/3 1/2 0/3 ");
  EXPECT_EQ(seats(Device::kCuda, 0, 2, 1), "0/2 0/2 ");
}

TEST(ShareGpus, TooFewAreRefusedWithTheRemedy) {
  EXPECT_THAT([] { seats(Device::kAuto, 1, 1, 1); },
              ThrowsMessage<BadInput>(HasSubstr("device: cuda to let workers share")));
  EXPECT_THAT(
      [] { seats(Device::kCuda, 3, 0, 2); },
      ThrowsMessage<BadInput>(HasSubstr("has 2 visible GPUs, but needs 3 for its learner.ranks.")));
  EXPECT_THROW(seats(Device::kCuda, 0, 1, 0), BadInput);
}

}  // namespace
}  // namespace cohort::run
