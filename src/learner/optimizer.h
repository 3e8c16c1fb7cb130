#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "learner/model.h"
#include "learner/options.h"

namespace cohort::learner {

/// AdamW on the fp32 masters. Weight decay spares norms and biases.
class AdamW {
 public:
  AdamW(std::span<const Buffer> buffers, const OptimizerOptions& options);

  /// Clips the gradients, whose norm is given, and updates the masters.
  void step(double learning_rate, double grad_norm);

  [[nodiscard]] int64_t updates() const { return updates_; }

 private:
  struct State {
    at::Tensor master;
    at::Tensor grad;
    at::Tensor exp_avg;
    at::Tensor exp_avg_sq;
    double weight_decay;
  };

  OptimizerOptions options_;
  std::vector<State> states_;
  int64_t updates_ = 0;
};

}  // namespace cohort::learner
