#include <cohort/reward.h>

#include <csignal>
#include <string_view>

/// 1 if every field is as test_rewards.py sends it.
COHORT_REWARD(fields) {
  using namespace std::string_view_literals;
  *score = static_cast<double>(
      completion->size == sizeof *completion && completion->prompt == "hi"sv &&
      completion->text == "ab"sv && completion->id_count == 3 && completion->ids[2] == 1 &&
      completion->row_json == R"({"prompt": "hi"})"sv &&
      completion->kwargs_json == R"({"k": 2})"sv && completion->global_step == 2);
  return COHORT_SCORED;
}

COHORT_REWARD(crashes_on_the_short_one) {
  *score = 5;
  return completion->text_size == 1 ? std::raise(SIGSEGV) : COHORT_SCORED;
}
