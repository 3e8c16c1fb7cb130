#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/adamw.h"
#include "policy/ops/gpu/kernels/rows.h"

/// The optimizer's kernels. A row is kChunk values of a flat buffer.
namespace cohort::policy::gpu {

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

/// A fused AdamW update. Unlike ATen's, it also scales the gradient, rounds the master weights to
/// `value` and sums the update's metrics, all in one pass.
struct AdamW {
  Rows master;
  Rows grad;
  Rows exp_avg;
  Rows exp_avg_sq;
  Rows value;
  Dither dither;
  AdamWConstants step;
  UpdateSums<float>* sums;  // by row

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const UpdateSums<float> sum = team.sum(chunk_size(master.width, row), [&](int64_t i) {
      const int64_t at = (row * kChunk) + i;
      const float gradient = grad.get(0, at) * step.grad_scale;
      const float mean =
          exp_avg.get(0, at) + ((gradient - exp_avg.get(0, at)) * step.one_minus_beta1);
      const float square =
          (gradient * step.one_minus_beta2 * gradient) + (exp_avg_sq.get(0, at) * step.beta2);
      const float before = master.get(0, at);
      const float old_value = value.get(0, at);
      const float change =
          (mean / ((sqrtf(square) * step.inverse_sqrt_bias_correction2) + step.eps) *
           step.step_size) +
          (before * step.lr_times_decay);
      exp_avg.set(0, at, mean);
      exp_avg_sq.set(0, at, square);
      master.set(0, at, before - change);
      const float after = master.get(0, at);
      value.set(0, at, dither(after, at));
      const float is_meant = change == 0 ? 0 : 1;
      const float movement = after - before;
      return UpdateSums<float>{is_meant, after == before ? is_meant : 0, movement * movement,
                               (value.get(0, at) - old_value) * movement};
    });
    team.each(1, [&](int64_t) { sums[row] = sum; });
  }
};

}  // namespace cohort::policy::gpu
