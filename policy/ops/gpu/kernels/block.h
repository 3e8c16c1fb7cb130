#pragma once

#include <c10/util/Float8_e4m3fn.h>

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/rows.h"

/// The kernels of a transformer block. Each computes one row with a team of threads.
namespace cohort::policy::gpu {

template <typename Team>
C10_HOST_DEVICE float inverse_rms(const Team& team, const Rows& x, int64_t row, float eps) {
  const float squares = team.sum(x.width, [&](int64_t i) { return x.get(row, i) * x.get(row, i); });
  return 1 / sqrtf((squares / static_cast<float>(x.width)) + eps);
}

struct RmsNorm {
  Rows x;
  const float* weight;
  float eps;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const float scale = inverse_rms(team, x, row, eps);
    team.each(x.width, [&](int64_t i) { out.set(row, i, x.get(row, i) * scale * weight[i]); });
  }
};

struct RmsNormBackward {
  Rows x;
  const float* weight;
  float eps;
  Rows grad;
  Rows x_grad;
  Rows weight_terms;  // their column sums are the weight's gradient

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const float scale = inverse_rms(team, x, row, eps);
    const auto normed = [&](int64_t i) { return x.get(row, i) * scale; };
    const auto scaled_grad = [&](int64_t i) { return grad.get(row, i) * weight[i]; };
    const float along = team.sum(x.width, [&](int64_t i) { return scaled_grad(i) * normed(i); }) /
                        static_cast<float>(x.width);
    team.each(x.width, [&](int64_t i) {
      x_grad.set(row, i, scale * (scaled_grad(i) - (normed(i) * along)));
      weight_terms.set(row, i, grad.get(row, i) * normed(i));
    });
  }
};

/// Applies rotary position embeddings. A row holds all heads of one token.
struct Rope {
  Rows x;
  Rows rotations;
  float direction;  // -1 gives the gradient
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const auto pairs = static_cast<int32_t>(rotations.width / 2);
    team.each(x.width / 2, [&](int64_t i) {
      const int32_t pair = static_cast<int32_t>(i) % pairs;
      const int64_t first = (2 * i) - pair;
      const float cos = rotations.get(row, pair);
      const float sin = direction * rotations.get(row, pairs + pair);
      const float a = x.get(row, first);
      const float b = x.get(row, first + pairs);
      out.set(row, first, (a * cos) - (b * sin));
      out.set(row, first + pairs, (b * cos) + (a * sin));
    });
  }
};

struct Swiglu {
  Rows gate_up;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(out.width, [&](int64_t i) {
      const float gate = gate_up.get(row, i);
      out.set(row, i, gate / (1 + expf(-gate)) * gate_up.get(row, out.width + i));
    });
  }
};

struct SwigluBackward {
  Rows gate_up;
  Rows grad;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(grad.width, [&](int64_t i) {
      const float gate = gate_up.get(row, i);
      const float up = gate_up.get(row, grad.width + i);
      const float sigmoid = 1 / (1 + expf(-gate));
      const float scaled_grad = grad.get(row, i) * sigmoid;
      out.set(row, i, scaled_grad * up * (1 + (gate * (1 - sigmoid))));
      out.set(row, grad.width + i, scaled_grad * gate);
    });
  }
};

/// Quantises a row to FP8 e4m3 with a power-of-two scale, as policy/ops/fp8.cc does with ATen. Rows
/// and columns past the input's are filled with zeros.
struct Quantise {
  Rows x;
  int64_t rows;
  c10::Float8_e4m3fn* values;
  int64_t padded_width;
  float* inverse_scales;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const auto value = [&](int64_t i) { return row < rows && i < x.width ? x.get(row, i) : 0; };
    const float peak = team.max(padded_width, [&](int64_t i) { return fabsf(value(i)); });
    const auto exact = static_cast<float>(448 / fmax(static_cast<double>(peak), 1e-12));
    const auto scale = same_bits<float>(same_bits<uint32_t>(exact) & 0x7F800000U);
    team.each(padded_width,
              [&](int64_t i) { values[(row * padded_width) + i] = value(i) * scale; });
    team.each(1, [&](int64_t) { inverse_scales[row] = 1 / scale; });
  }
};

/// Copies each token's key and value to its slot of the KV cache.
struct StoreInCache {
  Rows keys;
  Rows values;
  const int32_t* slots;
  Rows cached_keys;
  Rows cached_values;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(keys.width, [&](int64_t i) {
      cached_keys.set(slots[row], i, keys.get(row, i));
      cached_values.set(slots[row], i, values.get(row, i));
    });
  }
};

/// Merges attention over a sequence's prefix into `own`, its attention over its own keys. Each is
/// weighted by its share of the whole softmax's denominator, which the logsumexps give.
struct JoinPrefix {
  Rows own;
  Rows prefix;
  Rows own_log_sums;     // [heads, tokens]
  Rows prefix_log_sums;  // [heads, tokens]
  int32_t head_dim;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(own.width, [&](int64_t i) {
      const int32_t head = static_cast<int32_t>(i) / head_dim;
      const float log_sum = prefix_log_sums.get(head, row);
      if (fabsf(log_sum) == INFINITY) return;  // flash attention's answer where there is no key
      const float share = 1 / (1 + expf(own_log_sums.get(head, row) - log_sum));
      own.set(row, i, ((1 - share) * own.get(row, i)) + (share * prefix.get(row, i)));
    });
  }
};

}  // namespace cohort::policy::gpu
