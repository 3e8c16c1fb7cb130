#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/block.h"

namespace cohort::policy::gpu {

/// Takes a Gated DeltaNet one token further: the convolution, the delta rule, the norm and the
/// gate. It rounds between those, as the learner's separate ops do.
///
/// A team has one key head of one token, with the value heads that it serves. No other team reads
/// or writes those channels, so it can update their tail and their states in place. A thread has
/// one column of a state, and so neighbours read neighbouring addresses.
struct DeltaNetStep {
  Rows projected;        // a token's channels, then its output's gates, then all b, then all a
  const int32_t* steps;  // [tokens, 2]: the states that it goes from and to; negative is none
  int32_t key_heads;
  int32_t key_dim;
  int32_t value_heads;
  int32_t value_dim;
  Rows convolution;  // [channels, taps]
  const float* log_rates;
  const float* step_bias;
  const float* norm;
  float eps;
  Rows tails;      // [states · (taps - 1), channels]
  float* states;   // [states, value_heads, key_dim, value_dim]
  float* scratch;  // [tokens, channels]
  Rows out;

  /// What one team works on. `query`, `key` and `values` are the first of its channels of each.
  struct Task {
    int64_t token;
    int64_t from;
    int64_t to;
    int32_t first_head;  // of the values
    int32_t query;
    int32_t key;
    int32_t values;
    float* channels;  // the token's, after the convolution
  };

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const int64_t token = row / key_heads;
    const auto key_head = static_cast<int32_t>(row % key_heads);
    const int32_t heads = value_heads / key_heads;
    const int32_t columns = heads * value_dim;
    const Task task{token,
                    steps[2 * token],
                    steps[(2 * token) + 1],
                    key_head * heads,
                    key_head * key_dim,
                    (key_heads + key_head) * key_dim,
                    (2 * key_heads * key_dim) + (key_head * columns),
                    scratch + (token * tails.width)};
    team.each(key_dim, [&](int64_t i) {
      convolve(task, task.query + i);
      convolve(task, task.key + i);
    });
    team.each(columns, [&](int64_t i) { convolve(task, task.values + i); });
    scale_to(team, task.channels + task.query, 1 / sqrtf(static_cast<float>(key_dim)));
    scale_to(team, task.channels + task.key, 1);
    team.each(columns, [&](int64_t i) { update_column(task, static_cast<int32_t>(i)); });
    for (int32_t head = 0; head < heads; ++head) write_head(team, task, head);
  }

  /// Also moves the channel's tail on by one token.
  C10_HOST_DEVICE void convolve(const Task& task, int64_t channel) const {
    const int64_t kept = convolution.width - 1;
    float sum = 0;
    for (int64_t tap = 0; tap <= kept; ++tap) {
      float input = 0;
      if (tap == kept) {
        input = projected.get(task.token, channel);
      } else if (task.from >= 0) {
        input = tails.get((task.from * kept) + tap, channel);
      }
      sum += input * convolution.get(channel, tap);
      if (tap > 0 && task.to >= 0) tails.set((task.to * kept) + tap - 1, channel, input);
    }
    task.channels[channel] = out.rounded(silu(sum));
  }

  template <typename Team>
  C10_HOST_DEVICE void scale_to(const Team& team, float* head, float length) const {
    const float squares = team.sum(key_dim, [&](int64_t i) { return head[i] * head[i]; });
    const float scale = length / sqrtf(squares + 1e-6F);
    team.each(key_dim, [&](int64_t i) { head[i] *= scale; });
  }

  /// DeltaRule's formula for one of the team's values, which the output then replaces.
  C10_HOST_DEVICE void update_column(const Task& task, int32_t column) const {
    const int32_t head = task.first_head + (column / value_dim);
    const int64_t b = tails.width + out.width + head;
    const float beta = sigmoid_of(Activation::kSigmoid, projected.get(task.token, b));
    const float a = projected.get(task.token, b + value_heads) + step_bias[head];
    const float decay = expf(-expf(log_rates[head]) * (a > 20 ? a : log1pf(expf(a))));
    const auto element = [&](int64_t state, int32_t i) -> float& {
      return states[(((((state * value_heads) + head) * key_dim) + i) * value_dim) +
                    (column % value_dim)];
    };
    // It loads several elements before it uses any, so that their loads overlap.
    const auto each_decayed = [&](const auto& use) {
      for (int32_t first = 0; first < key_dim; first += kPack) {
        Pack pack;
        for (int32_t i = 0; i < kPack; ++i)
          pack[i] = task.from >= 0 && first + i < key_dim ? element(task.from, first + i) : 0;
        for (int32_t i = 0; i < kPack; ++i) {
          if (first + i < key_dim) use(first + i, decay * pack[i]);
        }
      }
    };
    const float* key = task.channels + task.key;
    float recalled = 0;
    each_decayed([&](int32_t i, float state) { recalled += state * key[i]; });
    const float delta = beta * (task.channels[task.values + column] - recalled);
    float output = 0;
    each_decayed([&](int32_t i, float state) {
      state += key[i] * delta;
      output += state * task.channels[task.query + i];
      if (task.to >= 0) element(task.to, i) = state;
    });
    task.channels[task.values + column] = out.rounded(output);
  }

  template <typename Team>
  C10_HOST_DEVICE void write_head(const Team& team, const Task& task, int32_t head) const {
    const float* outputs = task.channels + task.values + (int64_t{head} * value_dim);
    const float squares = team.sum(value_dim, [&](int64_t i) { return outputs[i] * outputs[i]; });
    const float scale = inverse_rms(squares, value_dim, eps);
    team.each(value_dim, [&](int64_t i) {
      const int64_t column = (int64_t{task.first_head + head} * value_dim) + i;
      const float gate = silu(projected.get(task.token, tails.width + column));
      out.set(task.token, column, gate * out.rounded(outputs[i] * scale * norm[i]));
    });
  }

  C10_HOST_DEVICE static float silu(float x) { return x * sigmoid_of(Activation::kSilu, x); }
};

}  // namespace cohort::policy::gpu
