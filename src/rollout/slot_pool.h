#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "policy/segment.h"

namespace cohort::rollout {

/// Hands out contiguous runs of KV cache slots, first fit.
class SlotPool {
 public:
  [[nodiscard]] int32_t size() const { return size_; }

  /// Adds free slots at the end.
  void grow_to(int32_t size) {
    give_back({size_, size - size_});
    size_ = size;
  }

  std::optional<policy::Span> take(int32_t length);

  /// Any part of a run may come back by itself.
  void give_back(policy::Span run);

 private:
  int32_t size_ = 0;
  std::map<int32_t, int32_t> free_;  // from begin to end; no two touch
};

}  // namespace cohort::rollout
