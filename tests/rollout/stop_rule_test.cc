#include "rollout/stop_rule.h"

#include <gtest/gtest.h>

#include <random>

namespace cohort::rollout {
namespace {

TEST(StopRule, StopsAtTheFirstTokenAfterWhichTheWholeTextHasAString) {
  std::mt19937 random(1);
  const auto text = [&](size_t shortest, size_t longest) {
    std::string letters(shortest + (random() % (longest - shortest + 1)), ' ');
    for (char& letter : letters) letter = "ab\xc3"[random() % 3];
    return letters;
  };
  for (int round = 0; round < 500; ++round) {
    StopRule rule{.strings = {text(1, 6), text(3, 6)}};
    for (int id = 0; id < 10; ++id) rule.token_bytes.push_back(text(0, 4));
    comm::TokenIds ids;
    std::string whole;
    for (bool has_string = false; !has_string && ids.size() < 50;) {
      ids.push_back(static_cast<int32_t>(random() % 10));
      whole += rule.token_bytes[ids.back()];
      for (const std::string& stop : rule.strings)
        has_string |= whole.find(stop) != std::string::npos;
      ASSERT_EQ(rule.stops(ids), has_string) << round;
    }
  }
}

}  // namespace
}  // namespace cohort::rollout
