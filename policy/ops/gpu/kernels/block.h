#pragma once

#include <c10/util/Float8_e4m3fn.h>

#include <cmath>
#include <cstdint>

#include "policy/activation.h"
#include "policy/ops/gpu/kernels/rows.h"
#include "policy/quantization.h"

/// The kernels of a transformer block. Each computes one row with a team of threads.
namespace cohort::policy::gpu {

C10_HOST_DEVICE inline float inverse_rms(float squares, int64_t width, float eps) {
  return 1 / sqrtf((squares / static_cast<float>(width)) + eps);
}

template <typename Team>
C10_HOST_DEVICE float inverse_rms(const Team& team, const Rows& x, int64_t row, float eps) {
  const auto squares = [&](int64_t i) { return sum_of_squares(x.load(row, i)); };
  return inverse_rms(team.sum(count_packs(x.width), squares), x.width, eps);
}

struct RmsNorm {
  Rows x;
  Rows weight;
  float eps;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const float scale = inverse_rms(team, x, row, eps);
    const auto norm = [&](float value, float gain) { return value * scale * gain; };
    team.each(count_packs(x.width),
              [&](int64_t i) { out.store(row, i, map(norm, x.load(row, i), weight.load(0, i))); });
  }
};

/// Adds an update to the residual stream, and normalises the sum.
struct AddAndNorm {
  Rows hidden;
  Rows update;
  RmsNorm norm;  // its input receives the sum

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const auto add = [](float a, float b) { return a + b; };
    team.each(count_packs(hidden.width), [&](int64_t i) {
      norm.x.store(row, i, map(add, hidden.load(row, i), update.load(row, i)));
    });
    norm(team, row);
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
  int32_t head_dim;
  Rows rotations;   // of a head's first elements; the others are copied
  float direction;  // -1 gives the gradient
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const auto pairs = static_cast<int32_t>(rotations.width / 2);
    team.each(x.width / 2, [&](int64_t i) {
      const int32_t pair = static_cast<int32_t>(i) % (head_dim / 2);
      if (pair >= pairs) {
        for (int64_t j = 2 * i; j < (2 * i) + 2; ++j) out.set(row, j, x.get(row, j));
        return;
      }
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

/// The activation is this, times its input unless it is kSigmoid.
C10_HOST_DEVICE inline float sigmoid_of(Activation activation, float x) {
  return 1 /
         (1 + expf(activation == Activation::kGeluTanh ? -x * (kGeluLinear + (kGeluCubic * x * x))
                                                       : -x));
}

struct Glu {
  Rows gate_up;
  Activation activation;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const Rows gates = gate_up.columns(0, out.width);
    const Rows ups = gate_up.columns(out.width, out.width);
    const auto glu = [&](float gate, float up) {
      return (activation == Activation::kSigmoid ? 1 : gate) * sigmoid_of(activation, gate) * up;
    };
    team.each(count_packs(out.width), [&](int64_t i) {
      out.store(row, i, map(glu, gates.load(row, i), ups.load(row, i)));
    });
  }
};

struct GluBackward {
  Rows gate_up;
  Activation activation;
  Rows grad;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(grad.width, [&](int64_t i) {
      const float gate = gate_up.get(row, i);
      const float up = gate_up.get(row, grad.width + i);
      const float sigmoid = sigmoid_of(activation, gate);
      const float inner_slope =
          activation == Activation::kSilu ? 1 : kGeluLinear + (3 * kGeluCubic * gate * gate);
      const float scaled_grad = grad.get(row, i) * sigmoid;
      const bool is_sigmoid = activation == Activation::kSigmoid;
      const float slope = is_sigmoid ? 1 - sigmoid : 1 + (gate * (1 - sigmoid) * inner_slope);
      out.set(row, i, scaled_grad * up * slope);
      out.set(row, grad.width + i, is_sigmoid ? scaled_grad : scaled_grad * gate);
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

/// Widens a row of a matrix in four bits.
struct Widen {
  const QuantBlock* blocks;
  Quantization format;
  Levels levels;
  Rows out;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    team.each(out.width / kPack, [&](int64_t pack) {
      const int64_t first = (row * out.width) + (pack * kPack);
      const QuantBlock& block = blocks[first / QuantBlock::kWeights];
      const int64_t place = first % QuantBlock::kWeights;
      const auto scale =
          same_bits<float>(block.scale_bits(format, 2 * place / QuantBlock::kWeights));
      Pack values;
      for (int i = 0; i < kPack; ++i) {
        const uint8_t codes = block.codes[(place + i) / 2];
        values[i] = levels[i % 2 == 0 ? codes >> 4 : codes & 15] * scale;
      }
      out.store(row, pack, values);
    });
  }
};

}  // namespace cohort::policy::gpu
