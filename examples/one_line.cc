// A reward in C++: 1 for a completion of one line, and less for each further line.
//
//   c++ -std=c++17 -shared -fPIC -Iinclude examples/one_line.cc -o one_line.so
//   cohort train configs/quickstart.yaml rewards.2.function=one_line.so:one_line
#include <cohort/reward.h>

#include <algorithm>
#include <string_view>

COHORT_REWARD(one_line) {
  const std::string_view text(completion->text, completion->text_size);
  if (text.empty()) return COHORT_NOT_APPLICABLE;
  *score = 1 / static_cast<double>(1 + std::count(text.begin(), text.end(), '\n'));
  return COHORT_SCORED;
}
