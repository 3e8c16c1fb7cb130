#include "rollout/slot_pool.h"

namespace cohort::rollout {

std::optional<policy::Span> SlotPool::allocate(int32_t length) {
  for (const auto& run : free_) {
    const auto [begin, end] = run;  // a copy, which outlives the erase
    if (end - begin < length) continue;
    free_.erase(begin);
    if (begin + length < end) free_[begin + length] = end;
    return policy::Span{begin, length};
  }
  return {};
}

void SlotPool::free(policy::Span run) {
  const auto after = free_.extract(run.end());
  const int32_t end = after.empty() ? run.end() : after.mapped();
  const auto next = free_.lower_bound(run.begin);
  const bool joins = next != free_.begin() && std::prev(next)->second == run.begin;
  free_[joins ? std::prev(next)->first : run.begin] = end;
}

}  // namespace cohort::rollout
