#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "comm/protocol/training.h"
#include "learner/buffer.h"
#include "learner/options.h"

namespace cohort::learner {

/// AdamW on this rank's shard of the master weights. Norms and biases get no weight decay. The
/// moments lie where the masters do, which may be the host of a GPU.
class AdamW {
 public:
  /// One buffer with its moments. It shares the model's tensors, so a resume fills them in place.
  struct State {
    Buffer buffer;
    at::Tensor exp_avg;
    at::Tensor exp_avg_sq;
  };

  AdamW(const policy::Ops& ops, std::span<const Unit> units, const OptimizerOptions& options);

  /// Clips the gradients, updates the master weights, and rounds them to the compute dtype.
  [[nodiscard]] comm::Updated step(const comm::Update& request) const;

  /// Zeroes the moments.
  void restart() const;

  /// The state of each buffer that trains.
  [[nodiscard]] const std::vector<State>& states() const { return states_; }

 private:
  /// Both return the sums of Ops::adamw, on the masters' device.
  [[nodiscard]] at::Tensor update(const State& state, const Piece& piece,
                                  const policy::AdamWStep& step) const;
  [[nodiscard]] at::Tensor update_on_host(const State& state, const Piece& piece,
                                          const policy::AdamWStep& step) const;

  const policy::Ops& ops_;
  std::shared_ptr<const policy::Ops> host_ops_;
  OptimizerOptions options_;
  std::vector<State> states_;
};

}  // namespace cohort::learner
