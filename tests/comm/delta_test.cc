#include "comm/delta.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "comm/protocol/control.h"

namespace cohort::comm {
namespace {

using Bytes = std::vector<uint8_t>;

TEST(Delta, TakesTwoBytesForAStepToANeighbour) {
  const Bytes before = {0, 0, 0xFF, 0x3F, 0, 0, 5, 0};
  const Bytes after = {0, 0, 0x00, 0x40, 0, 0, 4, 0};
  EXPECT_EQ(make_delta(before, after), Bytes({1, 2, 1, 1}));
  EXPECT_EQ(make_delta(before, before), Bytes());
}

TEST(Delta, IsLosslessAndSmallerOrAbsent) {
  std::mt19937 random(1);
  int absent = 0;
  for (int trial = 0; trial < 500; ++trial) {
    Bytes before(2 * (1 + (random() % 700)));
    std::ranges::generate(before, std::ref(random));
    Bytes after = before;
    for (size_t count = random() % (before.size() >> (trial % 8) | 1); count > 0; --count) {
      after[random() % after.size()] = random();
    }
    const auto delta = make_delta(before, after);
    absent += delta ? 0 : 1;
    if (!delta) continue;
    EXPECT_LT(delta->size(), after.size());
    apply_delta(*delta, before);
    EXPECT_EQ(before, after);
  }
  EXPECT_GT(absent, 10);
  EXPECT_LT(absent, 100);
}

TEST(Delta, NeverWritesOutsideTheBuffer) {
  Bytes buffer(4);
  for (const Bytes& delta :
       {Bytes{2, 1}, Bytes{1, 1, 0, 1}, Bytes{0}, Bytes{0, 0x80}, Bytes(20, 0xFF)}) {
    EXPECT_THROW(apply_delta(delta, buffer), std::runtime_error);
  }
}

}  // namespace
}  // namespace cohort::comm
