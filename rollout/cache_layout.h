#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "policy/segment.h"

namespace cohort::rollout {

/// Rounds a number of slots up to whole pages.
constexpr int64_t whole_pages(int64_t slots) {
  return (slots + policy::kPageSlots - 1) / policy::kPageSlots * policy::kPageSlots;
}

/// The KV cache has three pools of slots. Layers that see every token keep their keys in the first.
/// Layers with a window keep theirs in the second, which drops what the window has passed. Layers
/// with a recurrence keep their states in the third, where each state takes a page.
enum Pool : uint8_t { kFullPool, kWindowedPool, kStatePool };
constexpr std::array kPools = {kFullPool, kWindowedPool, kStatePool};

template <typename T>
using ByPool = std::array<T, kPools.size()>;

/// The model, as it concerns the cache. A pool that it has no layers for stays empty.
struct CacheShape {
  int32_t window = 0;         // in tokens; 0 is none
  double windowed_share = 0;  // of a token's keys and values, that layers with the window hold
  double state_cost = 0;      // of the recurrences' states after one sequence, as cost() counts
  bool sees_whole_images = false;  // so one pass must compute all of an image's keys

  /// The memory that slots take, in tokens with keys in all layers.
  [[nodiscard]] double cost(const ByPool<int64_t>& slots) const {
    return ((1 - windowed_share) * static_cast<double>(slots[kFullPool])) +
           (windowed_share * static_cast<double>(slots[kWindowedPool])) +
           (state_cost * static_cast<double>(slots[kStatePool]) / policy::kPageSlots);
  }

  /// The start of the page with the first key that the token at `position` sees.
  [[nodiscard]] int64_t first_seen(int64_t position) const {
    return std::max<int64_t>(0, position + 1 - window) / policy::kPageSlots * policy::kPageSlots;
  }
};

/// The slots that one prompt or sequence holds. A slot holds one token.
struct Allocation {
  /// Consecutive slots of one pool, for the tokens from `first` on.
  struct Place {
    policy::Span slots;
    int32_t first = 0;
  };
  ByPool<Place> places;
  int32_t filled = 0;  // how many tokens have been computed

  /// The slots of those tokens. It begins with any that were dropped, which must not be read.
  [[nodiscard]] policy::Span computed(Pool pool) const {
    return {places[pool].slots.begin - places[pool].first, filled};
  }
};

/// What must happen to one pool before a pass.
struct PoolChange {
  /// Whole pages that change their place. All moves read before any writes.
  struct Move {
    policy::Span from;
    int32_t to;
  };
  int32_t slots = 0;        // the size of the pool
  std::vector<Move> moves;  // if the size is new, they cover all that is to be kept
};

/// Decides where allocations lie in the KV cache, and how large its pools are. Each place is
/// contiguous, since flash attention in LibTorch before 2.13 cannot read scattered pages.
///
/// It works like a copying garbage collector. A new place goes behind the last one, and so does one
/// that has outgrown its slots. Only when that passes the end of a pool are all of them packed from
/// the start, in larger pools if they would nearly fill these. That copies each key once, whereas
/// every decoding pass reads each key once.
class CacheLayout {
 public:
  /// The tokens for which an allocation needs slots in one pool.
  struct Range {
    int64_t first = 0;   // the start of a page
    int64_t needed = 0;  // with slots up to here it can stay where it is
    int64_t wanted = 0;  // the end of a page, up to which it gets slots whenever it is placed

    [[nodiscard]] int64_t slots() const { return wanted - first; }
  };
  struct Claim {
    Allocation* allocation;
    ByPool<Range> ranges;
  };

  [[nodiscard]] const ByPool<int64_t>& sizes() const { return sizes_; }

  /// Gives each claim the slots that it needs. All other allocations are void from here on. The
  /// wanted slots must cost `budget` at most, and the pools then do too.
  ByPool<PoolChange> place(std::span<const Claim> claims, const CacheShape& shape, int64_t budget);

 private:
  void resize(const ByPool<int64_t>& packed, const CacheShape& shape, int64_t budget);

  ByPool<int64_t> sizes_{};
  ByPool<int64_t> ends_{};  // of the last place
};

}  // namespace cohort::rollout
