#pragma once

#include <cstdint>
#include <vector>

#include "policy/decoder.h"
#include "rollout/cache_layout.h"

namespace cohort::rollout {

/// The tensors of the KV cache. It starts with no slots.
class KvCache {
 public:
  [[nodiscard]] int32_t slots() const { return slots_; }
  [[nodiscard]] const policy::KeyValues& layer(size_t index) const { return layers_.at(index); }

  /// Resizes the cache and moves its pages, a layer at a time so that it never exists twice.
  void apply(const CacheChange& change, const policy::Decoder& decoder);

 private:
  int32_t slots_ = 0;
  std::vector<policy::KeyValues> layers_;
};

}  // namespace cohort::rollout
