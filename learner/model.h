#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "comm/process_group.h"
#include "learner/buffer.h"
#include "learner/options.h"
#include "learner/unit_collectives.h"
#include "policy/decoder.h"

namespace cohort::learner {

/// Called between the blocks of a pass, when no weight is changing, to report progress.
using ProgressCallback = std::function<void()>;

/// One rank's pass through the model with one micro-batch.
struct Pass {
  struct Input {
    policy::Batch batch;
    at::Tensor targets;
  };
  std::optional<Input> input;  // a rank with no tokens left still makes every collective call
  bool is_last = false;        // whether it is the last pass before an update
  ProgressCallback on_progress;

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

/// The decoder with its weights sharded over ranks, as in FSDP but with explicit loops in place of
/// hooks. Weights are all-gathered a unit at a time. Unit 0, the root, holds the embedding, the
/// final norm and the LM head, and each later unit is one transformer block. All ranks must make
/// the same calls in the same order.
class Model {
 public:
  Model(policy::Decoder decoder, std::vector<Unit> units, comm::Mesh mesh, const Options& options);

  [[nodiscard]] const std::vector<Unit>& units() const { return units_; }

  /// Returns a gatherer that yields each unit once, from first to last.
  [[nodiscard]] UnitGatherer gather_in_order(
      UnitGatherer::Buffers which = UnitGatherer::Buffers::kAll) const;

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
