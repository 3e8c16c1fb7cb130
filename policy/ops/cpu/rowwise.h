#pragma once

#include <cstdint>

#include "policy/activation.h"
#include "policy/ops/cpu/matrix.h"

namespace cohort::policy::cpu {

/// Kernels that treat each row of a matrix alone, or sum over the rows in order.
struct RowwiseKernels {
  void (*rms_norm)(const Matrix& input, const float* weight, float eps, const Matrix& out);

  /// `weight_terms` is fp32, and its column sums are the weight's gradient.
  void (*rms_norm_backward)(const Matrix& input, const float* weight, float eps, const Matrix& grad,
                            const Matrix& input_grad, const Matrix& weight_terms);

  /// Rows are heads, token by token. A `direction` of -1 rotates back, which is the backward pass.
  void (*rope)(const Matrix& input, const Matrix& rotations, float direction, const Matrix& out);

  void (*glu)(const Matrix& gate_up, Activation activation, const Matrix& out);
  void (*glu_backward)(const Matrix& gate_up, Activation activation, const Matrix& grad,
                       const Matrix& gate_up_grad);

  /// As Ops::sum_rows. `places` has the shape of `weights`, which is fp32.
  void (*sum_rows)(const Matrix& rows, const int64_t* places, const Matrix& weights,
                   const Matrix& out);
  void (*sum_rows_backward)(const Matrix& rows, const int64_t* places, const Matrix& weights,
                            const Matrix& grad, const Matrix& rows_grad,
                            const Matrix& weights_grad);

  /// Turns fp32 logits into cap · tanh(logit / cap) in place.
  void (*cap_logits)(const Matrix& logits, float cap);

  /// Turns each row of logits into log_softmax(scale · row) in place. All matrices are fp32.
  /// `probs` gets the softmax, and `log_sums` each row's logsumexp.
  void (*log_softmax)(const Matrix& logits, float scale, const Matrix& probs, float* log_sums,
                      float* entropies);

  /// The gradient of Σ grad · log-prob of the target, for a range of the vocabulary. The targets
  /// count from the range's start, and may lie outside it. If the logits have been capped, it is
  /// the gradient from before that.
  void (*logits_backward)(const Matrix& logits, float cap, float scale, const float* log_sums,
                          const int64_t* targets, const float* grad, const Matrix& logits_grad);

  void (*widen)(const QuantizedRows& matrix, const Matrix& out);
  void (*add_column_sums)(const Matrix& input, float* sums);
  double (*sum_of_squares)(const float* values, int64_t size);
};

/// The kernels for the instruction set in use.
const RowwiseKernels& rowwise();

}  // namespace cohort::policy::cpu
