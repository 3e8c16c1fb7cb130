#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "policy/segment.h"

namespace cohort::rollout {

/// A first-fit allocator of contiguous ranges of KV cache slots. A slot holds one token.
class SlotPool {
 public:
  [[nodiscard]] int32_t size() const { return size_; }

  /// Adds free slots at the end.
  void grow_to(int32_t size) {
    free({size_, size - size_});
    size_ = size;
  }

  /// Allocates `length` consecutive slots, or returns nothing if no free range is that long.
  std::optional<policy::Span> allocate(int32_t length);

  /// Frees a range, which may be just a part of one that take() returned.
  void free(policy::Span run);

 private:
  int32_t size_ = 0;
  std::map<int32_t, int32_t> free_;  // each free range's begin and end; adjacent ones are merged
};

}  // namespace cohort::rollout
