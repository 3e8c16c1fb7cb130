#pragma once

#include <cstdint>
#include <span>

#include "policy/ops/cpu/matrix.h"
#include "policy/segment.h"

namespace cohort::policy::cpu {

/// The inputs of Ops::convolve.
struct Convolution {
  Matrix rows;
  const int64_t* taps;  // [tokens, weights.rows]
  Matrix weights;       // [taps, channels], fp32
};

/// The inputs of Ops::delta_rule.
struct DeltaTask {
  Matrix qkv;
  Matrix gates;
  const float* rates;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  std::span<const Recurrence> recurrences;
  float* states;
};

/// Where the delta rule's backward pass writes. `states` and `rates` are added to.
struct DeltaGrads {
  Matrix qkv;
  Matrix gates;
  float* rates;
  float* states;
};

/// Gated DeltaNet on the CPU. The forward pass goes token by token in sampling and in training
/// alike, so a token gets the same bits in both.
struct DeltaNetKernels {
  void (*convolve)(const Convolution& convolution, const Matrix& out);

  /// Both gradients are fp32, and are added to.
  void (*convolve_backward)(const Convolution& convolution, const Matrix& grad,
                            const Matrix& rows_grad, const Matrix& weights_grad);

  void (*delta_rule)(const DeltaTask& task, const Matrix& out);
  void (*delta_rule_backward)(const DeltaTask& task, const Matrix& grad, const DeltaGrads& grads);
};

/// The kernels for the instruction set in use.
const DeltaNetKernels& delta_net();

}  // namespace cohort::policy::cpu
