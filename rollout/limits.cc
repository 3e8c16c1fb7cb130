#include "rollout/limits.h"

#include <algorithm>
#include <cmath>

#include "policy/segment.h"

namespace cohort::rollout {

int64_t Limits::cost_of(int64_t tokens, int64_t states) const {
  const int64_t in_window = std::min(tokens, whole_pages(shape.window + headroom));
  return static_cast<int64_t>(
      std::ceil(shape.cost({tokens, in_window, states * policy::kPageSlots})));
}

SamplingCosts sampling_costs(const policy::ModelConfig& model, policy::Precision precision,
                             bool on_gpu) {
  const auto element_bytes =
      static_cast<int64_t>(c10::elementSize(policy::compute_dtype(precision)));
  int64_t elements = 0;
  int64_t windowed_elements = 0;
  int64_t state_bytes = 0;
  for (const policy::LayerConfig& layer : model.layers) {
    const policy::MixerNeeds needs = layer.mixer->needs();
    state_bytes += (element_bytes * needs.state) + (4 * needs.fp32_state);
    elements += needs.cached;
    if (needs.window > 0) windowed_elements += needs.cached;
  }
  elements = std::max<int64_t>(1, elements);  // as costs are counted in tokens
  // A GPU samples from fp32 log-probs alone, and a CPU holds the probabilities too.
  return {
      .slot_bytes = elements * element_bytes,
      .distribution_bytes = model.vocab_size * (on_gpu ? 4 : 8),
      .shape = {model.window(),
                static_cast<double>(windowed_elements) / static_cast<double>(elements),
                static_cast<double>(state_bytes) / static_cast<double>(elements * element_bytes),
                model.sees_whole_images()}};
}

Limits limits_for(const Resources& resources, const SamplingCosts& costs, double memory_fraction) {
  // With this many rows a matmul waits for arithmetic, not for its weights, so more gain nothing.
  constexpr int64_t kRowsOnGpu = 1024;
  constexpr int64_t kRowsPerThread = 128;
  // With this many it waits a little, which costs less than computing half of them again.
  constexpr int64_t kFewRowsPerThread = 16;
  constexpr int64_t kMaxSlots = 1 << 30;  // they are indexed in 32 bits

  const auto cache_bytes =
      static_cast<int64_t>(memory_fraction * static_cast<double>(resources.free_bytes));
  const int64_t slots = std::clamp<int64_t>(cache_bytes / costs.slot_bytes, 0, kMaxSlots);
  int64_t rows =
      resources.on_gpu ? kRowsOnGpu : std::min(kRowsOnGpu, kRowsPerThread * resources.threads);
  // A third of what is kept waits for its micro-batch to fill.
  const int64_t paced =
      std::max(kFewRowsPerThread * resources.threads, 2 * resources.kept_sequences / 3);
  if (paced <= 2 * resources.kept_sequences && 2 * paced <= resources.batch_sequences)
    rows = std::min(rows, paced);
  return {.slots = slots - (slots % policy::kPageSlots),
          .sequences =
              std::clamp<int64_t>(resources.free_bytes / 16 / costs.distribution_bytes, 1, rows),
          .shape = costs.shape};
}

}  // namespace cohort::rollout
