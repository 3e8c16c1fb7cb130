#pragma once

#include <cmath>
#include <cstdint>

namespace cohort::policy {

/// The numbers of one AdamW update.
struct AdamWStep {
  int64_t number = 1;  // from 1
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double grad_scale = 1;  // which clips

  [[nodiscard]] double bias_correction(double beta) const { return 1 - std::pow(beta, number); }
};

}  // namespace cohort::policy
