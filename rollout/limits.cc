#include "rollout/limits.h"

#include <algorithm>

#include "policy/segment.h"

namespace cohort::rollout {

SamplingCosts sampling_costs(const policy::ModelConfig& model, policy::Precision precision,
                             bool on_gpu) {
  const auto element_bytes =
      static_cast<int64_t>(c10::elementSize(policy::compute_dtype(precision)));
  // A GPU samples from fp32 log-probs alone, and a CPU holds the probabilities too.
  return {.slot_bytes = 2 * model.layers * model.kv_heads * model.head_dim * element_bytes,
          .distribution_bytes = model.vocab_size * (on_gpu ? 4 : 8)};
}

Limits limits_for(const Resources& resources, const SamplingCosts& costs, double memory_fraction) {
  // With this many rows a matmul waits for arithmetic, not for its weights, so more gain nothing.
  constexpr int64_t kRowsOnGpu = 1024;
  constexpr int64_t kRowsPerThread = 128;
  constexpr int64_t kMaxSlots = 1 << 30;  // they are indexed in 32 bits

  const auto cache_bytes =
      static_cast<int64_t>(memory_fraction * static_cast<double>(resources.free_bytes));
  const int64_t slots = std::clamp<int64_t>(cache_bytes / costs.slot_bytes, 0, kMaxSlots);
  const int64_t rows =
      resources.on_gpu ? kRowsOnGpu : std::min(kRowsOnGpu, kRowsPerThread * resources.threads);
  return {.slots = slots - (slots % policy::kPageSlots),
          .sequences =
              std::clamp<int64_t>(resources.free_bytes / 16 / costs.distribution_bytes, 1, rows)};
}

}  // namespace cohort::rollout
