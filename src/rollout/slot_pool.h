#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "policy/segment.h"

namespace cohort::rollout {

/// Hands out contiguous runs of KV cache slots, first fit.
class SlotPool {
 public:
  explicit SlotPool(int32_t slots) : free_{{0, slots}} {}

  std::optional<policy::Span> take(int32_t length);

  /// Any part of a run may come back by itself.
  void give_back(policy::Span run);

 private:
  std::map<int32_t, int32_t> free_;  // from begin to end; no two touch
};

}  // namespace cohort::rollout
