#pragma once

#include <cstdint>

#include "policy/model/model_config.h"
#include "policy/precision.h"
#include "rollout/cache_layout.h"

namespace cohort::rollout {

/// A prompt keeps its state from before its last token too. A member that comes late gets its first
/// token by computing that one again, and a recurrent state cannot be rewound.
constexpr int64_t kPromptStates = 2;

/// How much a sampler takes on at once.
struct Limits {
  int64_t slots = 0;              // the KV cache's budget, as CacheShape::cost(); in whole pages
  int64_t sequences = 0;          // that run at once
  int64_t prefill_tokens = 2048;  // in one pass, which bounds its activations; more are no faster
  int64_t headroom = 128;         // the fewest slots that a sequence gets to grow into
  CacheShape shape;

  /// What a prompt or a sequence that holds this many tokens and states costs while it is decoded.
  [[nodiscard]] int64_t cost_of(int64_t tokens, int64_t states = 1) const;
};

/// What a sampler has to work with.
struct Resources {
  bool on_gpu = false;
  int64_t threads = 1;
  int64_t free_bytes = 0;  // with those that its KV cache holds already
  // Where the learner trains ahead: the sequences of a batch, and how many of them it can reuse.
  int64_t batch_sequences = 0;
  int64_t kept_sequences = 0;
};

/// The bytes that one sampler needs for each token of its KV cache, and for the distribution of
/// each sequence's next token.
struct SamplingCosts {
  int64_t slot_bytes;
  int64_t distribution_bytes;
  CacheShape shape;
};

SamplingCosts sampling_costs(const policy::ModelConfig& model, policy::Precision precision,
                             bool on_gpu);

/// The KV cache may take `memory_fraction` of the free memory. As many sequences run as keep the
/// device busy, unless their distributions would take over a sixteenth of the free memory.
Limits limits_for(const Resources& resources, const SamplingCosts& costs, double memory_fraction);

}  // namespace cohort::rollout
