#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/dither.h"

namespace cohort::policy {

/// What the tuned kernels apply to each weight.
struct AdamWConstants {
  float grad_scale;
  float new_share1;  // 1 - beta1
  float new_share2;
  float beta2;
  float eps;
  float step_size;
  float unbias2;
  float shrink;
};

/// What an update did to some weights. A GPU keeps these in shared memory, which forbids defaults.
template <typename Number>
struct UpdateSums {
  Number meant;    // weights whose update was not 0
  Number lost;     // of those, the ones whose master was rounded back to where it was
  Number moved;    // Σ (the master's change)²
  Number visible;  // Σ the value's change · the master's change

  C10_HOST_DEVICE UpdateSums operator+(const UpdateSums& other) const {
    return {meant + other.meant, lost + other.lost, moved + other.moved, visible + other.visible};
  }
};

/// The numbers of one AdamW update.
struct AdamWStep {
  int64_t number = 1;  // from 1
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double grad_scale = 1;  // which clips

  [[nodiscard]] AdamWConstants constants() const {
    const auto narrow = [](double value) { return static_cast<float>(value); };
    const auto bias_correction = [&](double beta) { return 1 - std::pow(beta, number); };
    return {.grad_scale = narrow(grad_scale),
            .new_share1 = narrow(1 - beta1),
            .new_share2 = narrow(1 - beta2),
            .beta2 = narrow(beta2),
            .eps = narrow(eps),
            .step_size = narrow(learning_rate / bias_correction(beta1)),
            .unbias2 = narrow(1 / std::sqrt(bias_correction(beta2))),
            .shrink = narrow(learning_rate * weight_decay)};
  }
};

}  // namespace cohort::policy
