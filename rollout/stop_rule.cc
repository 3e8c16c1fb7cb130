#include "rollout/stop_rule.h"

#include <algorithm>

namespace cohort::rollout {
namespace {

bool ends_in_any(std::span<const std::string> strings, std::span<const int32_t> ids,
                 const std::vector<std::string>& token_bytes) {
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

}  // namespace

bool StopRule::stops(std::span<const int32_t> ids,
                     std::span<const std::string> more_strings) const {
  return std::ranges::count(eos_ids, ids.back()) > 0 || ends_in_any(strings, ids, token_bytes) ||
         ends_in_any(more_strings, ids, token_bytes);
}

}  // namespace cohort::rollout
