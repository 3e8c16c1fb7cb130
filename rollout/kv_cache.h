#pragma once

#include <cstdint>
#include <vector>

#include "policy/decoder.h"
#include "rollout/cache_layout.h"

namespace cohort::rollout {

/// The tensors of the KV cache. It starts with no slots.
class KvCache {
 public:
  [[nodiscard]] int64_t bytes() const;
  [[nodiscard]] const policy::KeyValues& layer(size_t index) const { return layers_.at(index); }

  [[nodiscard]] bool is_resized_by(const ByPool<PoolChange>& changes) const;

  /// Resizes the pools and moves their pages, a layer at a time so that none exists twice.
  void apply(const ByPool<PoolChange>& changes, const policy::Decoder& decoder);

 private:
  void apply(Pool pool, const PoolChange& change, const policy::Decoder& decoder);

  ByPool<int32_t> slots_{};
  std::vector<policy::KeyValues> layers_;
};

}  // namespace cohort::rollout
