#include "policy/ops/cpu/rowwise.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <span>

#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "policy/ops/cpu/rowwise.cc"
#include <hwy/foreach_target.h>

#include "policy/ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

constexpr int64_t kGrain = 1 << 14;  // the fewest elements that are worth waking a thread for

/// Calls body(row, T()) for each row, in parallel. T is the matrix's element type.
template <typename Body>
void for_each_row(const Matrix& matrix, const Body& body) {
  parallel(matrix.rows, ceil_div(kGrain, matrix.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(matrix.dtype, [&](auto type) HWY_ATTR {
      for (int64_t row = begin; row < end; ++row) body(row, type);
    });
  });
}

template <typename T>
float inverse_rms(const T* x, int64_t size, float eps) {
  return 1 / std::sqrt((dot(x, x, size) / static_cast<float>(size)) + eps);
}

void rms_norm(const Matrix& input, const float* weight, float eps, const Matrix& out) {
  with_type(out.dtype, [&]<typename Out>(Out) HWY_ATTR {
    for_each_row(input, [&]<typename In>(int64_t row, In) HWY_ATTR {
      const In* x = input.row<In>(row);
      Out* y = out.row<Out>(row);
      const Vector scale = splat(inverse_rms(x, input.columns, eps));
      for_each_vector(input.columns, [&](int64_t at, int64_t count) HWY_ATTR {
        store(hn::Mul(hn::Mul(load(x + at, count), scale), load(weight + at, count)), y + at,
              count);
      });
    });
  });
}

void rms_norm_backward(const Matrix& input, const float* weight, float eps, const Matrix& grad,
                       const Matrix& input_grad, const Matrix& weight_terms) {
  const int64_t size = input.columns;
  with_type(grad.dtype, [&]<typename Out>(Out) HWY_ATTR {
    for_each_row(input, [&]<typename In>(int64_t row, In) HWY_ATTR {
      const In* x = input.row<In>(row);
      const Out* dy = grad.row<Out>(row);
      In* dx = input_grad.row<In>(row);
      auto* terms = weight_terms.row<float>(row);
      const Vector scale = splat(inverse_rms(x, size, eps));
      const auto normed = [&](int64_t at, int64_t count)
                              HWY_ATTR { return hn::Mul(load(x + at, count), scale); };
      for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
        store(hn::Mul(load(dy + at, count), normed(at, count)), terms + at, count);
      });
      const Vector along = splat(dot(terms, weight, size) / static_cast<float>(size));
      for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
        const Vector weighted = hn::Mul(load(dy + at, count), load(weight + at, count));
        store(hn::Mul(hn::NegMulAdd(normed(at, count), along, weighted), scale), dx + at, count);
      });
    });
  });
}

void rope(const Matrix& input, const Matrix& rotations, float direction, const Matrix& out) {
  const int64_t half = rotations.columns / 2;
  const int64_t heads = input.rows / rotations.rows;
  for_each_row(input, [&]<typename T>(int64_t row, T) HWY_ATTR {
    const T* x = input.row<T>(row);
    T* y = out.row<T>(row);
    const float* table = rotations.row<float>(row / heads);
    for_each_vector(half, [&](int64_t at, int64_t count) HWY_ATTR {
      const Vector cos = load(table + at, count);
      const Vector sin = hn::Mul(load(table + half + at, count), splat(direction));
      const Vector first = load(x + at, count);
      const Vector second = load(x + half + at, count);
      store(hn::NegMulAdd(second, sin, hn::Mul(first, cos)), y + at, count);
      store(hn::MulAdd(first, sin, hn::Mul(second, cos)), y + half + at, count);
    });
    std::copy(x + rotations.columns, x + input.columns, y + rotations.columns);
  });
}

/// Returns kGeluLinear + cubic · x².
HWY_INLINE Vector gelu_factor(Vector x, float cubic) {
  return hn::MulAdd(hn::Mul(x, x), splat(cubic), splat(kGeluLinear));
}

HWY_INLINE Vector sigmoid_of(Activation activation, Vector x) {
  return sigmoid(activation == Activation::kGeluTanh ? hn::Mul(x, gelu_factor(x, kGeluCubic)) : x);
}

HWY_INLINE Vector activate(Activation activation, Vector x, Vector its_sigmoid) {
  return activation == Activation::kSigmoid ? its_sigmoid : hn::Mul(x, its_sigmoid);
}

void glu(const Matrix& gate_up, Activation activation, const Matrix& out) {
  const int64_t size = out.columns;
  for_each_row(gate_up, [&]<typename T>(int64_t row, T) HWY_ATTR {
    const T* x = gate_up.row<T>(row);
    T* y = out.row<T>(row);
    for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
      const Vector gate = load(x + at, count);
      store(hn::Mul(activate(activation, gate, sigmoid_of(activation, gate)),
                    load(x + size + at, count)),
            y + at, count);
    });
  });
}

void glu_backward(const Matrix& gate_up, Activation activation, const Matrix& grad,
                  const Matrix& gate_up_grad) {
  const int64_t size = grad.columns;
  for_each_row(gate_up, [&]<typename T>(int64_t row, T) HWY_ATTR {
    const T* x = gate_up.row<T>(row);
    const T* dy = grad.row<T>(row);
    T* dx = gate_up_grad.row<T>(row);
    for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
      const Vector gate = load(x + at, count);
      const Vector gate_sigmoid = sigmoid_of(activation, gate);
      const Vector activated = activate(activation, gate, gate_sigmoid);
      const Vector chained = activation == Activation::kGeluTanh
                                 ? hn::Mul(activated, gelu_factor(gate, 3 * kGeluCubic))
                                 : activated;
      const Vector slope = hn::MulAdd(chained, hn::Sub(splat(1), gate_sigmoid),
                                      activation == Activation::kSigmoid ? zeros() : gate_sigmoid);
      const Vector incoming = load(dy + at, count);
      store(hn::Mul(hn::Mul(incoming, load(x + size + at, count)), slope), dx + at, count);
      store(hn::Mul(incoming, activated), dx + size + at, count);
    });
  });
}

void sum_rows(const Matrix& rows, const int64_t* places, const Matrix& weights, const Matrix& out) {
  for_each_row(out, [&]<typename T>(int64_t token, T) HWY_ATTR {
    const int64_t* own = places + (token * weights.columns);
    for_each_vector(out.columns, [&](int64_t at, int64_t count) HWY_ATTR {
      Vector sum = zeros();
      for (int64_t j = 0; j < weights.columns; ++j)
        sum = hn::MulAdd(splat(weights.row<float>(token)[j]), load(rows.row<T>(own[j]) + at, count),
                         sum);
      store(sum, out.row<T>(token) + at, count);
    });
  });
}

void sum_rows_backward(const Matrix& rows, const int64_t* places, const Matrix& weights,
                       const Matrix& grad, const Matrix& rows_grad, const Matrix& weights_grad) {
  for_each_row(grad, [&]<typename T>(int64_t token, T) HWY_ATTR {
    const T* dy = grad.row<T>(token);
    for (int64_t j = 0; j < weights.columns; ++j) {
      const int64_t row = places[(token * weights.columns) + j];
      weights_grad.row<float>(token)[j] = dot(dy, rows.row<T>(row), grad.columns);
      const Vector weight = splat(weights.row<float>(token)[j]);
      for_each_vector(grad.columns, [&](int64_t at, int64_t count) HWY_ATTR {
        store(hn::Mul(weight, load(dy + at, count)), rows_grad.row<T>(row) + at, count);
      });
    }
  });
}

// tanh(x) is 2 sigmoid(2x) − 1.
void cap_logits(const Matrix& logits, float cap) {
  for_each_row(logits, [&](int64_t row, auto /*type*/) HWY_ATTR {
    auto* x = logits.row<float>(row);
    for_each_vector(logits.columns, [&](int64_t at, int64_t count) HWY_ATTR {
      const Vector half_tanh =
          hn::Sub(sigmoid(hn::Mul(load(x + at, count), splat(2 / cap))), splat(0.5));
      store(hn::Mul(half_tanh, splat(2 * cap)), x + at, count);
    });
  });
}

HWY_INLINE Vector logprob(Vector logits, float scale, float log_sum) {
  return hn::Sub(hn::Mul(logits, splat(scale)), splat(log_sum));
}

void log_softmax(const Matrix& logits, float scale, const Matrix& probs, float* log_sums,
                 float* entropies) {
  for_each_row(logits, [&](int64_t row, auto /*type*/) HWY_ATTR {
    auto* x = logits.row<float>(row);
    const float log_sum = softmax(x, logits.columns, scale, probs.row<float>(row));
    for_each_vector(logits.columns, [&](int64_t at, int64_t count) HWY_ATTR {
      store(logprob(load(x + at, count), scale, log_sum), x + at, count);
    });
    log_sums[row] = log_sum;
    entropies[row] = -dot(x, probs.row<float>(row), logits.columns);
  });
}

void logits_backward(const Matrix& logits, float cap, float scale, const float* log_sums,
                     const int64_t* targets, const float* grad, const Matrix& logits_grad) {
  for_each_row(logits_grad, [&]<typename T>(int64_t row, T) HWY_ATTR {
    const float* x = logits.row<float>(row);
    T* dx = logits_grad.row<T>(row);
    const Vector gain = splat(grad[row] * scale);
    const Vector target = splat(static_cast<float>(targets[row]));
    const float log_sum = log_sums[row];
    for_each_vector(logits.columns, [&](int64_t at, int64_t count) HWY_ATTR {
      const Vector probs = exp_nonpositive(logprob(load(x + at, count), scale, log_sum));
      const Vector chosen = hn::IfThenElseZero(hn::Eq(hn::Iota(kFloats, at), target), splat(1));
      const Vector tanh = cap == 0 ? zeros() : hn::Mul(load(x + at, count), splat(1 / cap));
      const Vector slope = hn::NegMulAdd(tanh, tanh, splat(1));
      store(hn::Mul(hn::Mul(hn::Sub(chosen, probs), gain), slope), dx + at, count);
    });
  });
}

void widen(const QuantizedRows& matrix, const Matrix& out) {
  const Levels levels = levels_of(matrix.format);
  for_each_row(out, [&]<typename T>(int64_t row, T) HWY_ATTR {
    T* to = out.row<T>(row);
    T values[16];
    for (int64_t half = 0; half < 2 * matrix.blocks_in_row; ++half) {
      const QuantBlock& block = matrix.blocks[(row * matrix.blocks_in_row) + (half / 2)];
      const Vector scale = splat(std::bit_cast<float>(block.scale_bits(matrix.format, half % 2)));
      for (int64_t at = 0; at < 16; at += kLanes)
        store(hn::Mul(load(levels.data() + at), scale), values + at);
      for (const uint8_t codes : std::span(block.codes).subspan(half % 2 * 16, 16)) {
        *to++ = values[codes >> 4];
        *to++ = values[codes & 15];
      }
    }
  });
}

void add_column_sums(const Matrix& input, float* sums) {
  parallel(input.columns, 128, [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(input.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t row = 0; row < input.rows; ++row) {
        const T* x = input.row<T>(row) + begin;
        float* out = sums + begin;
        for_each_vector(end - begin, [&](int64_t at, int64_t count) HWY_ATTR {
          store(hn::Add(load(out + at, count), load(x + at, count)), out + at, count);
        });
      }
    });
  });
}

double sum_of_squares(const float* values, int64_t size) {
  constexpr int64_t kRun = 1024;  // short enough to sum in fp32
  std::vector<double> sums(ceil_div(size, kGrain));
  parallel(size, kGrain, [&](int64_t begin, int64_t end) HWY_ATTR {
    double sum = 0;
    for (int64_t at = begin; at < end; at += kRun) {
      sum += dot(values + at, values + at, std::min(kRun, end - at));
    }
    sums[begin / kGrain] = sum;
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

const RowwiseKernels& rowwise() {
  static constexpr RowwiseKernels kKernels{
      rms_norm, rms_norm_backward, rope,          glu,         glu_backward,
      sum_rows, sum_rows_backward, cap_logits,    log_softmax, logits_backward,
      widen,    add_column_sums,   sum_of_squares};
  return kKernels;
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::policy::cpu {

HWY_EXPORT(rowwise);

const RowwiseKernels& rowwise() { return HWY_DYNAMIC_DISPATCH(rowwise)(); }

}  // namespace cohort::policy::cpu
#endif
