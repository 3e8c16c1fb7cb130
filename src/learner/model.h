#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "comm/process_group.h"
#include "learner/buffer.h"
#include "learner/options.h"
#include "learner/unit_traffic.h"
#include "policy/decoder.h"

namespace cohort::learner {

/// Called between units, when no weight is changing.
using Pulse = std::function<void()>;

/// One micro-batch on one rank.
struct Pass {
  struct Input {
    policy::Batch batch;
    at::Tensor targets;
  };
  std::optional<Input> input;  // a rank with no tokens left still makes every collective call
  bool is_last = false;
  Pulse pulse;

  /// The error of this pass or an earlier one. A rank that fails goes on as one without tokens, so
  /// that the others are not left waiting in a collective call, and can still save.
  std::exception_ptr& failure;

  /// Calls `work` with the input, if there is one and nothing has failed.
  void compute(const std::function<void(const Input&)>& work) const {
    try {
      if (input && !failure) work(*input);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }
};

/// Sharded units, a root and one per block, with explicit loops over them: gather, compute,
/// release; then in reverse: gather, differentiate, reduce.
class Model {
 public:
  Model(policy::Decoder decoder, std::vector<Unit> units, comm::Mesh mesh, const Options& options);

  [[nodiscard]] const std::vector<Unit>& units() const { return units_; }

  /// Gathers each unit once, in order.
  [[nodiscard]] Gathers gather_in_order(Gathers::Buffers which = Gathers::Buffers::kAll) const;

  /// Returns the log-probs of the targets, without a gradient.
  [[nodiscard]] at::Tensor logprobs(const Pass& pass) const;

  /// Adds the gradient of loss(log-probs of the targets), a scalar, to the shards.
  void accumulate_gradient(const Pass& pass,
                           const std::function<at::Tensor(const at::Tensor&)>& loss) const;

 private:
  [[nodiscard]] policy::UnitWeights bind(size_t unit, const std::vector<at::Tensor>& values) const;
  [[nodiscard]] bool stays_for_backward(size_t unit) const;
  [[nodiscard]] std::deque<size_t> training_order() const;

  policy::Decoder decoder_;
  std::vector<Unit> units_;
  comm::Mesh mesh_;
  Options options_;
};

}  // namespace cohort::learner
