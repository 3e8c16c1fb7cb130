#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/block.h"

/// The kernels of attention over a KV cache.
namespace cohort::policy::gpu {

/// Where flash attention has one head of a token, if each token takes `folded_heads` rows.
struct FoldedPlace {
  int64_t row;
  int64_t head;

  C10_HOST_DEVICE FoldedPlace(int64_t token, int32_t own_head, int32_t folded_heads)
      : row((token * folded_heads) + (own_head % folded_heads)), head(own_head / folded_heads) {}
};

/// Adds the bias to a token's queries, keys and values, normalises and rotates the first two, and
/// stores the last two in the token's slot. It rounds after each step, as the learner's separate
/// kernels do, so that the two agree.
///
/// RoPE pairs each element in the first half of a head's rotated part with one in the second half.
/// So a thread takes a pack from each half, and needs nothing from other threads. The rest of a
/// head is cut in halves too.
struct PrepareQkv {
  Rows projected;  // a row has all heads of one token
  int32_t head_dim;
  Rows bias;        // this, the norms and the rotations have no data if their step is skipped
  Rows query_norm;  // the norms are as wide as one head
  Rows key_norm;
  float eps;
  Rows query_rotations;
  Rows key_rotations;
  const int32_t* slots;  // negative for padding
  Rows queries;
  int32_t folded_heads;
  Rows cached_keys;
  Rows cached_values;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const int64_t first_key = queries.width * folded_heads;
    const int64_t first_value = first_key + cached_keys.width;
    const int64_t slot = slots[row];
    const int32_t packs = head_packs();
    team.each((slot < 0 ? first_key : projected.width) / head_dim * packs, [&](int64_t task) {
      const int32_t number = static_cast<int32_t>(task) / packs;
      const int64_t head = int64_t{number} * head_dim;  // its first column
      const int32_t i = static_cast<int32_t>(task) % packs;
      Halves x = biased(row, head, i);
      if (head >= first_value) {
        store(x, cached_values, slot, head - first_value, i);
        return;
      }
      const bool is_query = head < first_key;
      if (const Rows norm = is_query ? query_norm : key_norm; norm.data != nullptr)
        x = normed(x, head_scale(row, head), load(norm, 0, 0, i));
      if (i < rotated_packs())
        x = rotated(x, load(is_query ? query_rotations : key_rotations, row, 0, i));
      if (is_query) {
        const FoldedPlace place(row, number, folded_heads);
        store(x, queries, place.row, place.head * head_dim, i);
      } else {
        store(x, cached_keys, slot, head - first_key, i);
      }
    });
  }

  /// The packs with the same number in the two halves of a part of a head.
  struct Halves {
    Pack low;
    Pack high;
  };

  /// A head's Halves are numbered from those of its rotated part on.
  [[nodiscard]] C10_HOST_DEVICE int32_t rotated_packs() const {
    return static_cast<int32_t>(count_packs(key_rotations.width / 2));
  }
  [[nodiscard]] C10_HOST_DEVICE int32_t head_packs() const {
    return rotated_packs() +
           static_cast<int32_t>(count_packs((head_dim - key_rotations.width) / 2));
  }

  /// Calls `access` with the two halves that hold the head's i-th Halves, and their pack's number.
  template <typename Access>
  // NOLINTNEXTLINE(modernize-use-nodiscard): one returns nothing
  C10_HOST_DEVICE auto visit(const Rows& heads, int64_t head, int32_t i,
                             const Access& access) const {
    const bool is_rotated = i < rotated_packs();
    const int64_t first = head + (is_rotated ? 0 : key_rotations.width);
    const int64_t half = (is_rotated ? key_rotations.width : head_dim - key_rotations.width) / 2;
    return access(heads.columns(first, half), heads.columns(first + half, half),
                  is_rotated ? i : i - rotated_packs());
  }

  [[nodiscard]] C10_HOST_DEVICE Halves load(const Rows& from, int64_t row, int64_t head,
                                            int32_t i) const {
    return visit(from, head, i, [&](const Rows& low, const Rows& high, int32_t pack) {
      return Halves{low.load(row, pack), high.load(row, pack)};
    });
  }

  C10_HOST_DEVICE void store(const Halves& x, const Rows& to, int64_t row, int64_t head,
                             int32_t i) const {
    visit(to, head, i, [&](const Rows& low, const Rows& high, int32_t pack) {
      low.store(row, pack, x.low);
      high.store(row, pack, x.high);
    });
  }

  [[nodiscard]] C10_HOST_DEVICE Halves biased(int64_t row, int64_t head, int32_t i) const {
    const Halves x = load(projected, row, head, i);
    if (bias.data == nullptr) return x;
    const Halves terms = load(bias, 0, head, i);
    const auto add = [&](float value, float term) { return projected.rounded(value + term); };
    return {map(add, x.low, terms.low), map(add, x.high, terms.high)};
  }

  /// Each of a head's threads sums the whole head, which is short, so that none waits for another.
  [[nodiscard]] C10_HOST_DEVICE float head_scale(int64_t row, int64_t head) const {
    float squares = 0;
    for (int32_t i = 0; i < head_packs(); ++i) {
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

/// Merges a token's attention over its prefix with that over its own keys, and unfolds the heads.
/// Each is weighted by its share of the whole softmax's denominator, which the logsumexps give.
struct JoinPrefix {
  Rows own;
  Rows prefix;
  Rows own_log_sums;  // this and the next have a row for each head
  Rows prefix_log_sums;
  int32_t head_dim;  // a multiple of kPack
  int32_t folded_heads;
  const float* sinks;  // by head, or null
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t token) const {
    const int32_t packs = head_dim / kPack;
    team.each(count_packs(out.width), [&](int64_t i) {
      const FoldedPlace place(token, static_cast<int32_t>(i) / packs, folded_heads);
      const int64_t pack = (place.head * packs) + (static_cast<int32_t>(i) % packs);
      Pack joined = own.load(place.row, pack);
      const float own_log_sum = own_log_sums.get(place.head, place.row);
      const float sink = sinks == nullptr ? 0 : sinks[i / packs];
      float odds = expf(own_log_sum - sink);  // of the keys against the sink
      // Flash attention's logsumexp is infinite where there is no key.
      if (const float log_sum = prefix_log_sums.get(place.head, place.row);
          fabsf(log_sum) != INFINITY) {
        const float share = 1 / (1 + expf(own_log_sum - log_sum));
        const auto join = [&](float a, float b) { return ((1 - share) * a) + (share * b); };
        joined = map(join, joined, prefix.load(place.row, pack));
        odds += expf(log_sum - sink);
      }
      if (sinks != nullptr)
        joined = map([&](float value) { return value / (1 + (1 / odds)); }, joined);
      out.store(token, i, joined);
    });
  }
};

/// Attention of one head of one token, for heads that flash attention does not take. It goes
/// through the keys a tile at a time. Its sums are relative to the highest score so far, and so are
/// scaled down whenever a tile has a higher one.
struct AttendToCache {
  static constexpr int32_t kTile = 256;

  /// A range of slots for each token.
  struct Spans {
    const int32_t* starts;
    const int32_t* counts;
  };

  Rows queries;  // [tokens · heads, head_dim]
  int32_t heads;
  Rows keys;  // [slots, kv_heads · head_dim]
  Rows values;
  Spans prefixes;
  Spans own;
  float scale;
  const float* sinks;  // by head, or null
  float* scratch;      // [tokens · heads, kTile + head_dim]
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const int64_t head_dim = queries.width;
    const int64_t column = row % heads / (heads * head_dim / keys.width) * head_dim;
    const Rows head_keys = keys.columns(column, head_dim);
    float* weights = scratch + (row * (kTile + head_dim));
    float* sums = weights + kTile;
    team.each(head_dim, [&](int64_t i) { sums[i] = 0; });
    float peak = sinks == nullptr ? -INFINITY : sinks[row % heads];
    float total = sinks == nullptr ? 0 : 1;
    for (int part = 0; part < 2; ++part) {
      const Spans spans = part == 0 ? prefixes : own;
      const int32_t end = spans.starts[row / heads] + spans.counts[row / heads];
      for (int32_t first = spans.starts[row / heads]; first < end; first += kTile) {
        const int32_t size = end - first < kTile ? end - first : kTile;
        const float new_peak = fmaxf(peak, team.max(size, [&](int64_t key) {
          return weights[key] = scale * dot(row, head_keys, first + key);
        }));
        const float fade = expf(peak - new_peak);
        peak = new_peak;
        total = (fade * total) + team.sum(size, [&](int64_t key) {
          return weights[key] = expf(weights[key] - peak);
        });
        team.each(head_dim, [&](int64_t i) {
          float sum = fade * sums[i];
          for (int32_t key = 0; key < size; ++key)
            sum += weights[key] * values.get(first + key, column + i);
          sums[i] = sum;
        });
      }
    }
    team.each(head_dim, [&](int64_t i) { out.set(row, i, total == 0 ? 0 : sums[i] / total); });
  }

  [[nodiscard]] C10_HOST_DEVICE float dot(int64_t row, const Rows& head_keys, int64_t slot) const {
    float sum = 0;
    for (int64_t i = 0; i < count_packs(queries.width); ++i) {
      const Pack query = queries.load(row, i);
      const Pack key = head_keys.load(slot, i);
      for (int j = 0; j < kPack; ++j) sum += query[j] * key[j];
    }
    return sum;
  }
};

}  // namespace cohort::policy::gpu
