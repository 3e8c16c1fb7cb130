#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <variant>

#include "policy/ops/adamw.h"

/// The arithmetic of cohort's own GPU kernels, which compiles for the host too. A team of threads
/// computes one row. It offers, each ending in a barrier:
///   team.each(n, f)   calls f(i) for every i below n, in any order
///   team.sum(n, f)    gives all members the sum of f(i), in f's type
///   team.max(n, f)    and the largest, of floats
namespace cohort::policy::gpu {

enum class Dtype : uint8_t { kF32, kBf16, kF16 };

/// A matrix that is read and written as fp32.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t width;
  int64_t stride;

  [[nodiscard]] C10_HOST_DEVICE float get(int64_t row, int64_t i) const {
    const int64_t at = (row * stride) + i;
    if (dtype == Dtype::kBf16) return static_cast<const c10::BFloat16*>(data)[at];
    if (dtype == Dtype::kF16) return static_cast<const c10::Half*>(data)[at];
    return static_cast<const float*>(data)[at];
  }

  C10_HOST_DEVICE void set(int64_t row, int64_t i, float value) const {
    const int64_t at = (row * stride) + i;
    if (dtype == Dtype::kBf16) {
      static_cast<c10::BFloat16*>(data)[at] = value;
    } else if (dtype == Dtype::kF16) {
      static_cast<c10::Half*>(data)[at] = value;
    } else {
      static_cast<float*>(data)[at] = value;
    }
  }
};

template <typename To, typename From>
C10_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The blocks.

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
    const auto pulled = [&](int64_t i) { return grad.get(row, i) * weight[i]; };
    const float along = team.sum(x.width, [&](int64_t i) { return pulled(i) * normed(i); }) /
                        static_cast<float>(x.width);
    team.each(x.width, [&](int64_t i) {
      x_grad.set(row, i, scale * (pulled(i) - (normed(i) * along)));
      weight_terms.set(row, i, grad.get(row, i) * normed(i));
    });
  }
};

/// A row is one token's heads.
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
      const float pulled = grad.get(row, i) * sigmoid;
      out.set(row, i, pulled * up * (1 + (gate * (1 - sigmoid))));
      out.set(row, grad.width + i, pulled * gate);
    });
  }
};

/// fp8.h's recipe. Rows and columns past the input's are filled with zeros.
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

// Attention over the cache.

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

/// Turns attention over a sequence's own keys into attention over its prefix too.
struct JoinPrefix {
  Rows own;
  Rows prefix;
  Rows own_log_sums;  // this and the next: [heads, tokens]
  Rows prefix_log_sums;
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

// The head.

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

/// In place.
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

/// For the range of the vocabulary that begins at `first_id`.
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

/// One row is one token to draw. It needs no sort: top-k and top-p each find the lowest weight that
/// they keep, so tokens that tie at that weight all stay.
struct Draw {
  struct Request {
    double output;  // the row of the distribution
    double quantile;
    double factor;  // of the temperature; 0 takes the first of the likeliest
  };
  struct Result {
    double id;
    double logprob;
    double entropy;
  };

  const float* logprobs;
  int64_t stride;
  int64_t vocab_size;
  const float* entropy;
  int64_t top_k;
  double top_p;
  float min_p;
  const Request* requests;
  Result* results;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const Request request = requests[row];
    const auto output = static_cast<int64_t>(request.output);
    const float* line = logprobs + (output * stride);
    const float peak = team.max(vocab_size, [&](int64_t id) { return line[id]; });
    const float sharpness = request.factor > 0 ? static_cast<float>(1 / request.factor) : INFINITY;
    const auto weight = [&](int64_t id, float least) {
      const float value = line[id] == peak ? 1 : expf((line[id] - peak) * sharpness);
      return value >= least ? value : 0;
    };
    const auto mass = [&](int64_t first, int64_t size, float least) {
      return team.sum(size, [&](int64_t i) -> double { return weight(first + i, least); });
    };

    float least = 0;
    if (top_k > 0 && top_k < vocab_size) {
      least = highest([&](float bound) {
        return team.sum(vocab_size, [&](int64_t id) { return weight(id, bound) > 0 ? 1 : 0; }) >=
               top_k;
      });
    }
    if (top_p < 1) {
      const auto above = [&](float bound) {  // in fp32, since it is summed 30 times
        return team.sum(vocab_size, [&](int64_t id) { return weight(id, bound); });
      };
      const double nucleus = top_p * above(least);
      least = highest([&](float bound) { return above(bound) >= nucleus; });
    }
    least = fmaxf(least, min_p);

    // Halves the range until one token is left, and never turns to a half that has no weight.
    int64_t id = 0;
    double rest = request.factor > 0 ? request.quantile * mass(0, vocab_size, least) : 0;
    for (int64_t size = vocab_size; size > 1;) {
      const int64_t half = size / 2;
      const double lower = mass(id, half, least);
      if (rest < lower || mass(id + half, size - half, least) == 0) {
        size = half;
      } else {
        rest -= lower;
        id += half;
        size -= half;
      }
    }
    team.each(
        1, [&](int64_t) { results[row] = {static_cast<double>(id), line[id], entropy[output]}; });
  }

  /// The highest float below 2 for which `holds`, or 0. Such floats are ordered as their bits are.
  template <typename Holds>
  C10_HOST_DEVICE static float highest(const Holds& holds) {
    uint32_t bits = 0;
    for (uint32_t bit = 1U << 29; bit != 0; bit /= 2) {
      if (holds(same_bits<float>(bits | bit))) bits |= bit;
    }
    return same_bits<float>(bits);
  }
};

// The optimizer. A row is kChunk values of a flat buffer.

constexpr int64_t kChunk = 4096;

C10_HOST_DEVICE inline int64_t chunk_size(int64_t size, int64_t row) {
  const int64_t rest = size - (row * kChunk);
  return rest < kChunk ? rest : kChunk;
}

struct SumSquares {
  const float* values;
  int64_t size;
  double* sums;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const double sum = team.sum(chunk_size(size, row), [&](int64_t i) {
      const double value = values[(row * kChunk) + i];
      return value * value;
    });
    team.each(1, [&](int64_t) { sums[row] = sum; });
  }
};

/// Unlike ATen's, it also clips, rounds the master to the value and counts, all in one pass.
struct AdamW {
  Rows master;
  Rows grad;
  Rows exp_avg;
  Rows exp_avg_sq;
  Rows value;
  AdamWConstants step;
  int64_t* counts;  // [rows, 2], as Ops::adamw gives them

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    constexpr int32_t kLost = 2 * kChunk;  // so that one sum holds both counts
    const int32_t both = team.sum(chunk_size(master.width, row), [&](int64_t i) {
      const int64_t at = (row * kChunk) + i;
      const float gradient = grad.get(0, at) * step.grad_scale;
      const float mean = exp_avg.get(0, at) + ((gradient - exp_avg.get(0, at)) * step.new_share1);
      const float square =
          (gradient * step.new_share2 * gradient) + (exp_avg_sq.get(0, at) * step.beta2);
      const float before = master.get(0, at);
      const float change = (mean / ((sqrtf(square) * step.unbias2) + step.eps) * step.step_size) +
                           (before * step.shrink);
      exp_avg.set(0, at, mean);
      exp_avg_sq.set(0, at, square);
      master.set(0, at, before - change);
      const float after = master.get(0, at);
      value.set(0, at, after);
      return change == 0 ? 0 : 1 + (after == before ? kLost : 0);
    });
    team.each(2, [&](int64_t i) { counts[(2 * row) + i] = i == 0 ? both % kLost : both / kLost; });
  }
};

using Kernel =
    std::variant<RmsNorm, RmsNormBackward, Rope, Swiglu, SwigluBackward, Quantise, StoreInCache,
                 JoinPrefix, LogSoftmax, PickLogprobs, LogitsBackward, Draw, SumSquares, AdamW>;

}  // namespace cohort::policy::gpu
