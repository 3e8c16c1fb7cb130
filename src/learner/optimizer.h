#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "comm/messages.h"
#include "learner/buffer.h"
#include "learner/options.h"

namespace cohort::learner {

/// AdamW on this rank's masters. Weight decay spares norms and biases.
class AdamW {
 public:
  /// The buffer shares its tensors with the model's, so a resume fills them in place.
  struct State {
    Buffer buffer;
    at::Tensor exp_avg;
    at::Tensor exp_avg_sq;
  };

  AdamW(const policy::Ops& ops, std::span<const Unit> units, const OptimizerOptions& options);

  /// Clips the gradients, updates the masters, and rounds them to the values.
  [[nodiscard]] comm::Updated step(const comm::Update& update) const;

  /// One for each buffer that trains.
  [[nodiscard]] const std::vector<State>& states() const { return states_; }

 private:
  const policy::Ops& ops_;
  OptimizerOptions options_;
  std::vector<State> states_;
};

}  // namespace cohort::learner
