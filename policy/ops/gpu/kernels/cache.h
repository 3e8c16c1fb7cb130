#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/block.h"

/// The kernels before and after attention over a KV cache. A row holds all heads of one token.
namespace cohort::policy::gpu {

/// Adds the bias to a token's queries, keys and values, normalises and rotates the first two, and
/// stores the last two in the token's slot. It rounds after each step, as the learner's separate
/// kernels do, so that the two agree.
///
/// RoPE pairs each element of a head's first half with one of its second. So a thread takes a pack
/// from each half, and needs nothing from other threads.
struct PrepareQkv {
  Rows projected;
  int32_t head_dim;
  Rows bias;        // this, the norms and the rotations have no data if their step is skipped
  Rows query_norm;  // the norms and the rotations are as wide as one head
  Rows key_norm;
  float eps;
  Rows query_rotations;
  Rows key_rotations;
  const int32_t* slots;  // negative for padding
  Rows queries;
  Rows cached_keys;
  Rows cached_values;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const auto packs = static_cast<int32_t>(count_packs(half_width()));
    const int64_t first_value = queries.width + cached_keys.width;
    const int64_t slot = slots[row];
    team.each((slot < 0 ? queries : projected).width / head_dim * packs, [&](int64_t task) {
      const int64_t head =
          int64_t{static_cast<int32_t>(task) / packs} * head_dim;  // its first column
      const int32_t i = static_cast<int32_t>(task) % packs;
      Halves x = biased(row, head, i);
      if (head >= first_value) {
        store(x, cached_values, slot, head - first_value, i);
        return;
      }
      const bool is_query = head < queries.width;
      if (const Rows norm = is_query ? query_norm : key_norm; norm.data != nullptr)
        x = normed(x, head_scale(row, head), load(norm, 0, 0, i));
      if (const Rows table = is_query ? query_rotations : key_rotations; table.data != nullptr)
        x = rotated(x, load(table, row, 0, i));
      if (is_query) {
        store(x, queries, row, head, i);
      } else {
        store(x, cached_keys, slot, head - queries.width, i);
      }
    });
  }

  /// The packs with the same number in the two halves of a head.
  struct Halves {
    Pack low;
    Pack high;
  };

  [[nodiscard]] C10_HOST_DEVICE int64_t half_width() const { return head_dim / 2; }

  [[nodiscard]] C10_HOST_DEVICE Halves load(const Rows& from, int64_t row, int64_t head,
                                            int64_t i) const {
    return {from.columns(head, half_width()).load(row, i),
            from.columns(head + half_width(), half_width()).load(row, i)};
  }

  C10_HOST_DEVICE void store(const Halves& x, const Rows& to, int64_t row, int64_t head,
                             int64_t i) const {
    to.columns(head, half_width()).store(row, i, x.low);
    to.columns(head + half_width(), half_width()).store(row, i, x.high);
  }

  [[nodiscard]] C10_HOST_DEVICE Halves biased(int64_t row, int64_t head, int64_t i) const {
    const Halves x = load(projected, row, head, i);
    if (bias.data == nullptr) return x;
    const Halves terms = load(bias, 0, head, i);
    const auto add = [&](float value, float term) { return projected.rounded(value + term); };
    return {map(add, x.low, terms.low), map(add, x.high, terms.high)};
  }

  /// Each of a head's threads sums the whole head, which is short, so that none waits for another.
  [[nodiscard]] C10_HOST_DEVICE float head_scale(int64_t row, int64_t head) const {
    float squares = 0;
    for (int64_t i = 0; i < count_packs(half_width()); ++i) {
      const Halves x = biased(row, head, i);
      squares += sum_of_squares(x.low) + sum_of_squares(x.high);
    }
    return inverse_rms(squares, head_dim, eps);
  }

  [[nodiscard]] C10_HOST_DEVICE Halves normed(const Halves& x, float scale,
                                              const Halves& gains) const {
    const auto norm = [&](float value, float gain) {
      return projected.rounded(value * scale * gain);
    };
    return {map(norm, x.low, gains.low), map(norm, x.high, gains.high)};
  }

  C10_HOST_DEVICE static Halves rotated(const Halves& x, const Halves& cos_sin) {
    Halves result;
    for (int i = 0; i < kPack; ++i) {
      result.low[i] = (x.low[i] * cos_sin.low[i]) - (x.high[i] * cos_sin.high[i]);
      result.high[i] = (x.high[i] * cos_sin.low[i]) + (x.low[i] * cos_sin.high[i]);
    }
    return result;
  }
};

/// Merges attention over a sequence's prefix into `own`, its attention over its own keys. Each is
/// weighted by its share of the whole softmax's denominator, which the logsumexps give.
struct JoinPrefix {
  Rows own;
  Rows prefix;
  Rows own_log_sums;     // [heads, tokens]
  Rows prefix_log_sums;  // [heads, tokens]
  int32_t head_dim;      // a multiple of kPack

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(count_packs(own.width), [&](int64_t i) {
      const int32_t head = static_cast<int32_t>(i) * kPack / head_dim;
      const float log_sum = prefix_log_sums.get(head, row);
      if (fabsf(log_sum) == INFINITY) return;  // flash attention's answer where there is no key
      const float share = 1 / (1 + expf(own_log_sums.get(head, row) - log_sum));
      const auto join = [&](float a, float b) { return ((1 - share) * a) + (share * b); };
      own.store(row, i, map(join, own.load(row, i), prefix.load(row, i)));
    });
  }
};

}  // namespace cohort::policy::gpu
