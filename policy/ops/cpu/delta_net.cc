#include "policy/ops/cpu/delta_net.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <vector>

#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "policy/ops/cpu/delta_net.cc"
#include <hwy/foreach_target.h>

#include "policy/ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

/// A token's convolution before its SiLU, in one vector of channels.
template <typename T>
HWY_INLINE Vector sum_of_taps(const Convolution& convolution, int64_t token, int64_t at,
                              int64_t count) {
  const auto& [rows, taps, weights] = convolution;
  Vector sum = zeros();
  for (int64_t tap = 0; tap < weights.rows; ++tap) {
    const T* row = rows.row<T>(taps[(token * weights.rows) + tap]);
    sum = hn::MulAdd(load(row + at, count), load(weights.row<float>(tap) + at, count), sum);
  }
  return sum;
}

void convolve(const Convolution& convolution, const Matrix& out) {
  parallel(out.rows, 4, [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(out.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t token = begin; token < end; ++token) {
        for_each_vector(out.columns, [&](int64_t at, int64_t count) HWY_ATTR {
          const Vector sum = sum_of_taps<T>(convolution, token, at, count);
          store(hn::Mul(sum, sigmoid(sum)), out.row<T>(token) + at, count);
        });
      }
    });
  });
}

HWY_INLINE void add_product(Vector left, Vector right, float* sums, int64_t count) {
  store(hn::MulAdd(left, right, load(sums, count)), sums, count);
}

// Threads share out the channels, since a row adds to the gradients of the rows before it.
void convolve_backward(const Convolution& convolution, const Matrix& grad, const Matrix& rows_grad,
                       const Matrix& weights_grad) {
  const Matrix& weights = convolution.weights;
  parallel(grad.columns, 512, [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(grad.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t token = 0; token < grad.rows; ++token) {
        for_each_vector(end - begin, [&](int64_t offset, int64_t count) HWY_ATTR {
          const int64_t at = begin + offset;
          const Vector sum = sum_of_taps<T>(convolution, token, at, count);
          const Vector gate = sigmoid(sum);
          const Vector slope = hn::MulAdd(hn::Mul(sum, gate), hn::Sub(splat(1), gate), gate);
          const Vector sum_grad = hn::Mul(load(grad.row<T>(token) + at, count), slope);
          for (int64_t tap = 0; tap < weights.rows; ++tap) {
            const int64_t row = convolution.taps[(token * weights.rows) + tap];
            add_product(sum_grad, load(weights.row<float>(tap) + at, count),
                        rows_grad.row<float>(row) + at, count);
            add_product(sum_grad, load(convolution.rows.row<T>(row) + at, count),
                        weights_grad.row<float>(tap) + at, count);
          }
        });
      }
    });
  });
}

// The delta rule. A state's columns do not depend on each other, so the kernels take a *strip* of a
// few vectors of them through all of a recurrence's tokens, while that strip stays in cache.
//
// The backward pass needs each token's state, in reverse. It goes forward once and keeps every
// kStride-th state. Then it computes the states of one stride at a time again, from the last on.
constexpr int kStripVectors = 4;
constexpr int64_t kStride = 16;

template <int kVectors>
struct Strip {
  int64_t first;  // column
  int64_t lanes;  // of a single vector, which alone may be partial

  [[nodiscard]] int64_t count() const { return kVectors > 1 ? kLanes : lanes; }

  template <typename Body>
  static HWY_INLINE void each(const Body& body) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) body(v, v * kLanes);
  }
};

template <typename Body>
HWY_INLINE void for_each_strip(int64_t columns, const Body& body) {
  int64_t first = 0;
  for (; first + (kStripVectors * kLanes) <= columns; first += kStripVectors * kLanes)
    body(Strip<kStripVectors>{first, kLanes});
  for (; first < columns; first += kLanes) body(Strip<1>{first, std::min(kLanes, columns - first)});
}

/// A strip of one state.
struct StateRows {
  float* data;
  int64_t stride;

  [[nodiscard]] float* row(int64_t index) const { return data + (index * stride); }
};

float scalar_sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

/// One value head's inputs for the tokens of one recurrence, in fp32.
class Head {
 public:
  explicit Head(const DeltaTask& task) : task_(task), zeros_(kStripVectors * kLanes) {}

  template <typename T>
  void read(Span tokens, int64_t head) {
    const int64_t size = task_.key_dim;
    const int64_t key_head = head / (task_.value_heads / task_.key_heads);
    head_ = head;
    queries.resize(tokens.length * size);
    keys.resize(tokens.length * size);
    values.resize(tokens.length * task_.value_dim);
    betas.resize(tokens.length);
    decays.resize(tokens.length);
    for (int64_t t = 0; t < tokens.length; ++t) {
      const T* row = task_.qkv.row<T>(tokens.begin + t);
      scale(row + (key_head * size), query_gain(), &queries[t * size]);
      scale(row + ((task_.key_heads + key_head) * size), 1, &keys[t * size]);
      convert(row + first_value(), task_.value_dim, &values[t * task_.value_dim]);
      const float* gates = task_.gates.row<float>(tokens.begin + t);
      betas[t] = scalar_sigmoid(gates[head]);
      // A subnormal state would be slow to multiply.
      const float log_decay = -task_.rates[head] * softplus(gates[task_.value_heads + head]);
      decays[t] = log_decay < -60 ? 0 : std::exp(log_decay);
    }
  }

  [[nodiscard]] float query_gain() const {
    return 1 / std::sqrt(static_cast<float>(task_.key_dim));
  }
  [[nodiscard]] int64_t first_value() const {
    return (2 * task_.key_heads * task_.key_dim) + (head_ * task_.value_dim);
  }

  template <typename T>
  [[nodiscard]] float inverse_length(const T* x) const {
    return 1 / std::sqrt(dot(x, x, task_.key_dim) + 1e-6F);
  }

  /// This head's part of one of `all`, from a column on. Recurrence::kNone is all zeros.
  [[nodiscard]] StateRows state(float* all, int32_t index, int64_t column) {
    if (index == Recurrence::kNone) return {zeros_.data(), 0};
    const int64_t matrix = (index * task_.value_heads) + head_;
    return {all + (matrix * task_.key_dim * task_.value_dim) + column, task_.value_dim};
  }

  /// Takes one token from a state to the next, which may be the same rows. Writes Sᵀk of the first
  /// state to `recalled`, and Sᵀq of the second to `output`.
  template <int kVectors>
  HWY_INLINE void advance(int64_t t, Strip<kVectors> strip, StateRows from, StateRows to,
                          float* recalled, float* output) const {
    const int64_t size = task_.key_dim;
    const int64_t count = strip.count();
    const float* query = &queries[t * size];
    const float* key = &keys[t * size];
    const Vector decay = splat(decays[t]);
    Vector sums[kVectors];
    Vector deltas[kVectors];
    strip.each([&](int v, int64_t) HWY_ATTR { sums[v] = zeros(); });
    for (int64_t i = 0; i < size; ++i) {
      strip.each([&](int v, int64_t at) HWY_ATTR {
        sums[v] = hn::MulAdd(splat(key[i]), load(from.row(i) + at, count), sums[v]);
      });
    }
    strip.each([&](int v, int64_t at) HWY_ATTR {
      store(sums[v], recalled + at);
      const Vector value = load(&values[(t * task_.value_dim) + strip.first + at], count);
      deltas[v] = hn::Mul(splat(betas[t]), hn::NegMulAdd(decay, sums[v], value));
      sums[v] = zeros();
    });
    for (int64_t i = 0; i < size; ++i) {
      const Vector k = splat(key[i]);
      const Vector q = splat(query[i]);
      strip.each([&](int v, int64_t at) HWY_ATTR {
        const Vector next = hn::MulAdd(k, deltas[v], hn::Mul(decay, load(from.row(i) + at, count)));
        store(next, to.row(i) + at, count);
        sums[v] = hn::MulAdd(q, next, sums[v]);
      });
    }
    strip.each([&](int v, int64_t at) HWY_ATTR { store(sums[v], output + at); });
  }

  std::vector<float> queries;  // [tokens, key_dim], scaled
  std::vector<float> keys;
  std::vector<float> values;  // [tokens, value_dim]
  std::vector<float> betas;
  std::vector<float> decays;

 private:
  template <typename T>
  void scale(const T* x, float gain, float* out) const {
    const Vector factor = splat(gain * inverse_length(x));
    for_each_vector(task_.key_dim, [&](int64_t at, int64_t count) HWY_ATTR {
      store(hn::Mul(load(x + at, count), factor), out + at, count);
    });
  }

  const DeltaTask& task_;
  int64_t head_ = 0;
  std::vector<float> zeros_;
};

void delta_rule(const DeltaTask& task, const Matrix& out) {
  parallel(task.value_heads, 1, [&](int64_t index, int64_t /*end*/) HWY_ATTR {
    Head head(task);
    std::vector<float> scratch(task.key_dim * kStripVectors * kLanes);
    with_type(out.dtype, [&]<typename T>(T) HWY_ATTR {
      for (const Recurrence& each : task.recurrences) {
        head.read<T>(each.tokens, index);
        for_each_strip(task.value_dim, [&]<int kVectors>(Strip<kVectors> strip) HWY_ATTR {
          const StateRows work{scratch.data(), kVectors * kLanes};
          StateRows from = head.state(task.states, each.from, strip.first);
          for (int64_t t = 0; t < each.tokens.length; ++t) {
            const bool is_kept = t + 1 == each.tokens.length && each.to != Recurrence::kNone;
            const StateRows to = is_kept ? head.state(task.states, each.to, strip.first) : work;
            float recalled[kVectors * kLanes];
            float output[kVectors * kLanes];
            head.advance(t, strip, from, to, recalled, output);
            convert(output, kVectors * strip.count(),
                    out.row<T>(each.tokens.begin + t) + (index * task.value_dim) + strip.first);
            from = to;
          }
        });
      }
    });
  });
}

/// The backward pass of the value heads that share one key head, whose gradients it sums.
template <typename T>
class KeyHeadBackward {
 public:
  KeyHeadBackward(const DeltaTask& task, const Matrix& grad, const DeltaGrads& grads)
      : task_(task), grad_(grad), grads_(grads), head_(task) {}

  void run(const Recurrence& each, int64_t key_head) {
    const int64_t length = each.tokens.length;
    const int64_t sharing = task_.value_heads / task_.key_heads;
    query_grads_.assign(length * task_.key_dim, 0);
    key_grads_.assign(length * task_.key_dim, 0);
    for (index_ = key_head * sharing; index_ < (key_head + 1) * sharing; ++index_) {
      head_.read<T>(each.tokens, index_);
      beta_grads_.assign(length, 0);
      decay_grads_.assign(length, 0);
      for_each_strip(task_.value_dim, [&](auto strip) HWY_ATTR { this->run_strip(each, strip); });
      write_gates(each.tokens);
    }
    write_unscaled(each.tokens, key_head, head_.query_gain(), query_grads_);
    write_unscaled(each.tokens, task_.key_heads + key_head, 1, key_grads_);
  }

 private:
  template <int kVectors>
  void run_strip(const Recurrence& each, Strip<kVectors> strip) {
    constexpr int64_t kWidth = kVectors * kLanes;
    const int64_t strides = ceil_div(each.tokens.length, kStride);
    const int64_t size = task_.key_dim * kWidth;
    states_.resize(std::max<size_t>(states_.size(), (1 + kStride + strides) * size));
    const auto scratch = [&](int64_t index) { return StateRows{&states_[index * size], kWidth}; };
    const auto first_of = [&](int64_t stride) {
      return stride == 0 ? head_.state(task_.states, each.from, strip.first)
                         : scratch(kStride + stride);
    };
    const auto for_each_part = [&](const auto& body) HWY_ATTR {
      for (int64_t i = 0; i < task_.key_dim; ++i)
        strip.each([&](int, int64_t at) HWY_ATTR { body(i, at); });
    };
    float recalled[kStride][kWidth];
    float unused[kWidth];
    for (int64_t t = 0; t < (strides - 1) * kStride; ++t) {
      const StateRows to = first_of((t / kStride) + 1);
      head_.advance(t, strip, t % kStride == 0 ? first_of(t / kStride) : to, to, recalled[0],
                    unused);
    }

    const StateRows state_grad = scratch(kStride);
    const StateRows last_grad = head_.state(grads_.states, each.to, strip.first);
    for_each_part([&](int64_t i, int64_t at) HWY_ATTR {
      store(load(last_grad.row(i) + at, strip.count()), state_grad.row(i) + at);
    });
    for (int64_t stride = strides - 1; stride >= 0; --stride) {
      const int64_t first = stride * kStride;
      const int64_t count = std::min(kStride, each.tokens.length - first);
      const auto before = [&](int64_t t) { return t == 0 ? first_of(stride) : scratch(t - 1); };
      for (int64_t t = 0; t < count; ++t)
        head_.advance(first + t, strip, before(t), scratch(t), recalled[t], unused);
      for (int64_t t = count - 1; t >= 0; --t)
        retreat(each.tokens.begin, first + t, strip, {before(t), scratch(t), state_grad},
                recalled[t]);
    }
    if (each.from == Recurrence::kNone) return;
    const StateRows first_grad = head_.state(grads_.states, each.from, strip.first);
    for_each_part([&](int64_t i, int64_t at) HWY_ATTR {
      add_product(splat(1), load(state_grad.row(i) + at), first_grad.row(i) + at, strip.count());
    });
  }

  struct Around {
    StateRows before;
    StateRows after;
    StateRows grad;  // of `after`, and then of `before`
  };

  // The token computed error = v − decay · recalled, δ = β · error, and after = decay · before + k
  // δᵀ.
  template <int kVectors>
  HWY_INLINE void retreat(int64_t first_row, int64_t t, Strip<kVectors> strip, const Around& states,
                          const float* recalled) {
    const int64_t size = task_.key_dim;
    const int64_t count = strip.count();
    const float* query = &head_.queries[t * size];
    const float* key = &head_.keys[t * size];
    const T* output_grad = grad_.row<T>(first_row + t) + (index_ * task_.value_dim) + strip.first;
    Vector output_grads[kVectors];
    Vector delta_grads[kVectors];
    Vector decay_terms[kVectors];
    strip.each([&](int v, int64_t at) HWY_ATTR {
      output_grads[v] = load(output_grad + at, count);
      delta_grads[v] = decay_terms[v] = zeros();
    });
    for (int64_t i = 0; i < size; ++i) {
      const Vector q = splat(query[i]);
      const Vector k = splat(key[i]);
      Vector query_terms = zeros();
      strip.each([&](int v, int64_t at) HWY_ATTR {
        const Vector grad = hn::MulAdd(q, output_grads[v], load(states.grad.row(i) + at));
        store(grad, states.grad.row(i) + at);
        delta_grads[v] = hn::MulAdd(k, grad, delta_grads[v]);
        decay_terms[v] = hn::MulAdd(grad, load(states.before.row(i) + at, count), decay_terms[v]);
        query_terms =
            hn::MulAdd(load(states.after.row(i) + at, count), output_grads[v], query_terms);
      });
      query_grads_[(t * size) + i] += total(query_terms);
    }

    const Vector decay = splat(head_.decays[t]);
    const Vector beta = splat(head_.betas[t]);
    Vector deltas[kVectors];
    Vector recalled_grads[kVectors];
    strip.each([&](int v, int64_t at) HWY_ATTR {
      const Vector value = load(&head_.values[(t * task_.value_dim) + strip.first + at], count);
      const Vector error = hn::NegMulAdd(decay, load(recalled + at), value);
      const Vector error_grad = hn::Mul(beta, delta_grads[v]);
      store(error_grad, grads_.qkv.row<T>(first_row + t) + head_.first_value() + strip.first + at,
            count);
      beta_grads_[t] += total(hn::Mul(delta_grads[v], error));
      decay_grads_[t] += total(hn::NegMulAdd(error_grad, load(recalled + at), decay_terms[v]));
      deltas[v] = hn::Mul(beta, error);
      recalled_grads[v] = hn::Neg(hn::Mul(decay, error_grad));
    });
    for (int64_t i = 0; i < size; ++i) {
      const Vector k = splat(key[i]);
      Vector key_terms = zeros();
      strip.each([&](int v, int64_t at) HWY_ATTR {
        const Vector grad = load(states.grad.row(i) + at);
        key_terms = hn::MulAdd(grad, deltas[v], key_terms);
        key_terms =
            hn::MulAdd(load(states.before.row(i) + at, count), recalled_grads[v], key_terms);
        store(hn::MulAdd(k, recalled_grads[v], hn::Mul(decay, grad)), states.grad.row(i) + at);
      });
      key_grads_[(t * size) + i] += total(key_terms);
    }
  }

  void write_gates(Span tokens) {
    for (int64_t t = 0; t < tokens.length; ++t) {
      const float a = task_.gates.row<float>(tokens.begin + t)[task_.value_heads + index_];
      auto* out = grads_.gates.row<float>(tokens.begin + t);
      const float log_decay_grad = decay_grads_[t] * head_.decays[t];
      out[index_] = beta_grads_[t] * head_.betas[t] * (1 - head_.betas[t]);
      out[task_.value_heads + index_] = -log_decay_grad * task_.rates[index_] * scalar_sigmoid(a);
      grads_.rates[index_] -= log_decay_grad * softplus(a);
    }
  }

  /// Takes the gradient of queries or keys back through their scaling to the length `gain`. `place`
  /// counts heads in a row of the input.
  void write_unscaled(Span tokens, int64_t place, float gain,
                      const std::vector<float>& scaled_grads) const {
    const int64_t size = task_.key_dim;
    for (int64_t t = 0; t < tokens.length; ++t) {
      const T* x = task_.qkv.row<T>(tokens.begin + t) + (place * size);
      const float* dy = &scaled_grads[t * size];
      const float inverse = head_.inverse_length(x);
      const Vector along = splat(dot(x, dy, size) * inverse * inverse);
      for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
        const Vector across = hn::NegMulAdd(load(x + at, count), along, load(dy + at, count));
        store(hn::Mul(across, splat(gain * inverse)),
              grads_.qkv.row<T>(tokens.begin + t) + (place * size) + at, count);
      });
    }
  }

  const DeltaTask& task_;
  const Matrix& grad_;
  const DeltaGrads& grads_;
  Head head_;
  int64_t index_ = 0;  // of the value head
  std::vector<float>
      states_;  // strips: those of one stride, their gradient, and each later stride's first
  std::vector<float> query_grads_;
  std::vector<float> key_grads_;
  std::vector<float> beta_grads_;
  std::vector<float> decay_grads_;
};

void delta_rule_backward(const DeltaTask& task, const Matrix& grad, const DeltaGrads& grads) {
  parallel(task.key_heads, 1, [&](int64_t key_head, int64_t /*end*/) HWY_ATTR {
    with_type(grad.dtype, [&]<typename T>(T) HWY_ATTR {
      KeyHeadBackward<T> backward(task, grad, grads);
      // In reverse, so that a prompt comes after the completions that add to its state's gradient.
      for (const Recurrence& each : std::views::reverse(task.recurrences))
        backward.run(each, key_head);
    });
  });
}

const DeltaNetKernels& delta_net() {
  static constexpr DeltaNetKernels kKernels{convolve, convolve_backward, delta_rule,
                                            delta_rule_backward};
  return kKernels;
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::policy::cpu {

HWY_EXPORT(delta_net);

const DeltaNetKernels& delta_net() { return HWY_DYNAMIC_DISPATCH(delta_net)(); }

}  // namespace cohort::policy::cpu
#endif
