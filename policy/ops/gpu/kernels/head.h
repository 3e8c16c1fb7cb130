#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/rows.h"

/// The kernels that turn logits into log-probs, and their gradient.
namespace cohort::policy::gpu {

/// fp32 logits, of which each row's first `vocab_size` belong to tokens.
struct Logits {
  float* data;
  int64_t stride;
  int64_t vocab_size;
  float scale;  // 1 / temperature

  [[nodiscard]] C10_HOST_DEVICE float scaled(int64_t row, int64_t id) const {
    return data[(row * stride) + id] * scale;
  }

  template <typename Team>
  [[nodiscard]] C10_HOST_DEVICE float log_sum(const Team& team, int64_t row) const {
    const float peak = team.max(vocab_size, [&](int64_t id) { return scaled(row, id); });
    return peak +
           logf(team.sum(vocab_size, [&](int64_t id) { return expf(scaled(row, id) - peak); }));
  }
};

/// Turns a row of logits into log-probs in place, and computes its entropy.
struct LogSoftmax {
  Logits logits;
  float* entropy;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const float log_sum = logits.log_sum(team, row);
    const float total = team.sum(logits.vocab_size, [&](int64_t id) {
      const float logprob = logits.scaled(row, id) - log_sum;
      logits.data[(row * logits.stride) + id] = logprob;
      return -expf(logprob) * logprob;
    });
    team.each(1, [&](int64_t) { entropy[row] = total; });
  }
};

/// Computes the log-prob of a row's target, and keeps the row's logsumexp for the backward pass.
struct PickLogprobs {
  Logits logits;
  const int64_t* targets;
  float* logprobs;
  float* log_sums;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const float log_sum = logits.log_sum(team, row);
    team.each(1, [&](int64_t) {
      logprobs[row] = logits.scaled(row, targets[row]) - log_sum;
      log_sums[row] = log_sum;
    });
  }
};

/// The logits' gradient from that of PickLogprobs, for the vocabulary range from `first_id` on.
struct LogitsBackward {
  Logits logits;
  int64_t first_id;
  const int64_t* targets;
  const float* log_sums;
  const float* grad;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const float gain = grad[row] * logits.scale;
    team.each(out.width, [&](int64_t i) {
      const float prob = i < logits.vocab_size ? expf(logits.scaled(row, i) - log_sums[row]) : 0;
      out.set(row, i, gain * ((first_id + i == targets[row] ? 1.0F : 0.0F) - prob));
    });
  }
};

}  // namespace cohort::policy::gpu
