#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/dither.h"

namespace cohort::policy {

/// The fp32 constants of one AdamW update, as the CPU and GPU kernels use them.
struct AdamWConstants {
  float grad_scale;
  float one_minus_beta1;
  float one_minus_beta2;
  float beta2;
  float eps;
  float step_size;  // the learning rate over the first moment's bias correction
  float inverse_sqrt_bias_correction2;
  float lr_times_decay;
};

/// Sums over some weights that show how much of an update survived rounding. The master is the
/// weight that the optimizer updates, and the value is its copy in the compute dtype. The fields
/// have no initialisers, since CUDA's shared memory forbids them.
template <typename Number>
struct UpdateSums {
  Number attempted;  // weights whose update was not 0
  Number lost;       // weights among `attempted` whose master was rounded back to where it was
  Number moved;      // Σ (the master's change)²
  Number visible;    // Σ the value's change · the master's change

  C10_HOST_DEVICE UpdateSums operator+(const UpdateSums& other) const {
    return {attempted + other.attempted, lost + other.lost, moved + other.moved,
            visible + other.visible};
  }
};

/// The hyperparameters of one AdamW update.
struct AdamWStep {
  int64_t number = 1;  // counts updates from 1, for the bias correction
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double grad_scale = 1;  // multiplies the gradient, to clip its norm

  [[nodiscard]] AdamWConstants constants() const {
    const auto narrow = [](double value) { return static_cast<float>(value); };
    const auto bias_correction = [&](double beta) { return 1 - std::pow(beta, number); };
    return {.grad_scale = narrow(grad_scale),
            .one_minus_beta1 = narrow(1 - beta1),
            .one_minus_beta2 = narrow(1 - beta2),
            .beta2 = narrow(beta2),
            .eps = narrow(eps),
            .step_size = narrow(learning_rate / bias_correction(beta1)),
            .inverse_sqrt_bias_correction2 = narrow(1 / std::sqrt(bias_correction(beta2))),
            .lr_times_decay = narrow(learning_rate * weight_decay)};
  }
};

}  // namespace cohort::policy
