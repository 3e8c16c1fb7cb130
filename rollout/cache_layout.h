#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "policy/segment.h"

namespace cohort::rollout {

/// Rounds a number of slots up to whole pages.
constexpr int64_t whole_pages(int64_t slots) {
  return (slots + policy::kPageSlots - 1) / policy::kPageSlots * policy::kPageSlots;
}

/// The consecutive slots of the KV cache that one prompt or sequence holds. A slot holds one token.
struct Allocation {
  policy::Span slots;
  int32_t filled = 0;  // how many of the first slots have their keys and values
};

/// What must happen to the KV cache before a pass.
struct CacheChange {
  /// Whole pages that change their place. All moves read before any writes.
  struct Move {
    policy::Span from;
    int32_t to;
  };
  int32_t slots = 0;        // the size of the cache
  std::vector<Move> moves;  // if the size is new, they cover all that is to be kept
};

/// Decides where allocations lie in the KV cache, and how large it is. Each is contiguous, since
/// flash attention in LibTorch before 2.13 cannot read scattered pages.
///
/// It works like a copying garbage collector. A new allocation goes behind the last one, and so
/// does one that has outgrown its slots. Only when that passes the end of the cache are all of them
/// packed from the start, in a larger cache if they would nearly fill this one. That copies each
/// key once, whereas every decoding pass reads each key once.
class CacheLayout {
 public:
  struct Claim {
    Allocation* allocation;
    int64_t needed;  // with this many slots it can stay where it is
    int64_t wanted;  // whole pages, which it gets whenever it is placed
  };

  [[nodiscard]] int64_t size() const { return size_; }

  /// Gives each claim the slots that it needs. All other allocations are void from here on. The
  /// wanted slots must add up to `max_size` at most.
  CacheChange place(std::span<const Claim> claims, int64_t max_size);

 private:
  int64_t size_ = 0;
  int64_t end_ = 0;  // of the last allocation
};

}  // namespace cohort::rollout
