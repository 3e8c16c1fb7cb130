#include "rollout/stop_rule.h"

#include <algorithm>

namespace cohort::rollout {

bool StopRule::stops(std::span<const int32_t> ids) const {
  if (std::ranges::count(eos_ids, ids.back()) > 0) return true;
  if (strings.empty() || token_bytes.at(ids.back()).empty()) return false;

  // A new match ends in the last token, so it begins less than a string's length before that.
  const size_t longest = std::ranges::max_element(strings, {}, &std::string::size)->size();
  std::string tail = token_bytes.at(ids.back());
  const size_t enough = tail.size() + longest - 1;
  for (auto id = ids.rbegin() + 1; id != ids.rend() && tail.size() < enough; ++id)
    tail.insert(0, token_bytes.at(*id));
  return std::ranges::any_of(
      strings, [&](const std::string& text) { return tail.find(text) != std::string::npos; });
}

}  // namespace cohort::rollout
