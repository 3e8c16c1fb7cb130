#include "rollout/cache_layout.h"

#include <algorithm>

namespace cohort::rollout {

CacheChange CacheLayout::place(std::span<const Claim> claims, int64_t max_size) {
  const auto can_stay = [](const Claim& claim) {
    return claim.needed <= claim.allocation->slots.length;
  };
  int64_t appended = 0;
  int64_t packed = 0;
  for (const Claim& claim : claims) {
    if (!can_stay(claim)) appended += claim.wanted;
    packed += claim.wanted;
  }

  const int64_t old_size = size_;
  const bool packs = end_ + appended > size_;
  if (packs) {
    end_ = 0;
    // Free slots at the end put off the next packing.
    if (packed + (packed / 8) > size_)
      size_ = std::min(max_size, whole_pages(packed + (packed / 4)));
  }

  CacheChange change{static_cast<int32_t>(size_)};
  for (const Claim& claim : claims) {
    if (!packs && can_stay(claim)) continue;
    auto& [slots, filled] = *claim.allocation;
    const policy::Span from{slots.begin, static_cast<int32_t>(whole_pages(filled))};
    slots = {static_cast<int32_t>(end_), static_cast<int32_t>(claim.wanted)};
    end_ += claim.wanted;
    if (filled > 0 && (slots.begin != from.begin || size_ != old_size))
      change.moves.push_back({from, slots.begin});
  }
  return change;
}

}  // namespace cohort::rollout
