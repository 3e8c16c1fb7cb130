#include "rollout/cache_layout.h"

namespace cohort::rollout {
namespace {

bool can_stay(const CacheLayout::Claim& claim, Pool pool) {
  const auto& [slots, first] = claim.allocation->places[pool];
  return first <= claim.ranges[pool].first && claim.ranges[pool].needed <= first + slots.length;
}

}  // namespace

// The pools share what the budget has to spare by their use of it, so one may shrink for the other.
// A new size costs a GPU its graphs, so a small gain is not worth one.
void CacheLayout::resize(const ByPool<int64_t>& packed, const CacheShape& shape, int64_t budget) {
  const double cost = shape.cost(packed);
  ByPool<int64_t> sizes{};
  bool is_worth_it = false;
  for (const Pool pool : kPools) {
    const int64_t used = packed[pool];
    const auto spare = static_cast<int64_t>(static_cast<double>(used) / std::max(cost, 1.0) *
                                            (static_cast<double>(budget) - cost));
    // Free slots at the end put off the next packing.
    sizes[pool] = std::min(used + spare - (spare % policy::kPageSlots),
                           std::max(sizes_[pool], whole_pages(used + (used / 4))));
    const bool is_tight = used + (used / 8) > sizes_[pool];
    is_worth_it |=
        used > sizes_[pool] || (is_tight && sizes[pool] > sizes_[pool] + (sizes_[pool] / 16));
  }
  if (is_worth_it) sizes_ = sizes;
}

ByPool<PoolChange> CacheLayout::place(std::span<const Claim> claims, const CacheShape& shape,
                                      int64_t budget) {
  ByPool<int64_t> packed{};
  bool packs = false;
  for (const Pool pool : kPools) {
    int64_t appended = 0;
    for (const Claim& claim : claims) {
      if (!can_stay(claim, pool)) appended += claim.ranges[pool].slots();
      packed[pool] += claim.ranges[pool].slots();
    }
    packs |= ends_[pool] + appended > sizes_[pool];
  }
  const ByPool<int64_t> old_sizes = sizes_;
  if (packs) {
    ends_ = {};
    resize(packed, shape, budget);
  }

  ByPool<PoolChange> changes;
  for (const Pool pool : kPools) {
    changes[pool].slots = static_cast<int32_t>(sizes_[pool]);
    for (const Claim& claim : claims) {
      if (!packs && can_stay(claim, pool)) continue;
      const Range& range = claim.ranges[pool];
      const auto first = static_cast<int32_t>(range.first);
      const int32_t filled = claim.allocation->filled;
      const int64_t in_use = pool == kStatePool && filled > 0 ? range.wanted : whole_pages(filled);
      const auto kept_end = static_cast<int32_t>(std::min(in_use, range.wanted));
      const policy::Span from{claim.allocation->computed(pool).begin + first, kept_end - first};
      const auto to = static_cast<int32_t>(ends_[pool]);
      claim.allocation->places[pool] = {{to, static_cast<int32_t>(range.slots())}, first};
      ends_[pool] += range.slots();
      if (from.length > 0 && (to != from.begin || sizes_[pool] != old_sizes[pool]))
        changes[pool].moves.push_back({from, to});
    }
  }
  return changes;
}

}  // namespace cohort::rollout
