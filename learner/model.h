#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <optional>
#include <vector>

#include "comm/process_group.h"
#include "learner/buffer.h"
#include "learner/held_prompt.h"
#include "learner/options.h"
#include "learner/pass_input.h"
#include "learner/unit_collectives.h"
#include "policy/decoder.h"

namespace cohort::learner {

/// Called between the blocks of a pass, when no weight is changing, to report progress.
using ProgressCallback = std::function<void()>;

/// One rank's pass through the model with one micro-batch.
struct Pass {
  std::optional<PassInput> input;  // a rank with no tokens left still makes every collective call
  bool is_last = false;            // whether it is the last pass before an update
  bool with_entropies = false;     // whether the loss reads them
  ProgressCallback on_progress;

  /// The error of this pass or an earlier one. A rank that fails goes on as one without tokens, so
  /// that the others are not left waiting in a collective call, and can still save.
  std::exception_ptr& failure;

  /// Calls `work` unless something has failed, and keeps its error.
  void attempt(const std::function<void()>& work) const {
    try {
      if (!failure) work();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  }

  /// Attempts `work` on the input, if there is one.
  void compute(const std::function<void(const PassInput&)>& work) const {
    if (input) attempt([&] { work(*input); });
  }

  /// Whether a held prompt outlives this pass.
  [[nodiscard]] bool keeps_prompt() const { return input && input->keeps_prompt && !failure; }
};

/// The decoder with its weights sharded over ranks, as in FSDP but with explicit loops in place of
/// hooks. Weights are all-gathered a unit at a time. All ranks must make the same calls in the same
/// order.
///
/// The passes over a share get the same `held`, which starts empty, and carries a prompt from one
/// to the next.
class Model {
 public:
  Model(policy::Decoder decoder, std::vector<Unit> units, comm::Mesh mesh, Options options);

  [[nodiscard]] const policy::Decoder& decoder() const { return decoder_; }
  [[nodiscard]] const std::vector<Unit>& units() const { return units_; }

  /// Returns a gatherer that yields each unit once, from first to last.
  [[nodiscard]] UnitGatherer gather_in_order(
      UnitGatherer::Buffers which = UnitGatherer::Buffers::kAll) const;

  /// Returns the log-probs of the loss's tokens, without a gradient.
  [[nodiscard]] at::Tensor logprobs(const Pass& pass, std::optional<HeldPrompt>& held) const;

  /// The same pass for a survey. It returns the tokens' entropies, if the pass asks for them.
  [[nodiscard]] at::Tensor survey(const Pass& pass, std::optional<HeldPrompt>& held) const;

  /// A scalar, from the tokens' log-probs and, if the pass asks for them, their entropies.
  using Loss = std::function<at::Tensor(const at::Tensor& logprobs, const at::Tensor& entropies)>;

  /// Adds the gradient of the loss to the shards.
  void accumulate_gradient(const Pass& pass, std::optional<HeldPrompt>& held, const Loss& loss);

 private:
  using Head = at::Tensor (Model::*)(const policy::UnitWeights& root, const PassInput& input,
                                     const policy::Stream& stream) const;

  [[nodiscard]] at::Tensor forward(const Pass& pass, std::optional<HeldPrompt>& held,
                                   Head head) const;
  [[nodiscard]] policy::Stream embed(const policy::UnitWeights& root, const PassInput& input,
                                     std::optional<HeldPrompt>& held) const;
  [[nodiscard]] policy::Stream block(const policy::UnitWeights& weights, const PassInput& input,
                                     const policy::Stream& stream,
                                     std::optional<HeldPrompt>& held) const;
  [[nodiscard]] at::Tensor loss_logprobs(const policy::UnitWeights& root, const PassInput& input,
                                         const policy::Stream& stream) const;
  [[nodiscard]] at::Tensor loss_entropies(const policy::UnitWeights& root, const PassInput& input,
                                          const policy::Stream& stream) const;
  [[nodiscard]] const Unit& unit_of(const policy::UnitWeights& weights) const {
    return units_[weights.layout().index];
  }
  [[nodiscard]] bool stays_for_backward(const policy::UnitWeights& block) const;
  [[nodiscard]] std::deque<size_t> training_order() const;

  policy::Decoder decoder_;
  std::vector<Unit> units_;
  comm::Mesh mesh_;
  Options options_;
  /// The units that are gathered for training. Autograd graphs point into these, and that of a held
  /// prompt lasts for several passes.
  policy::ModelWeights weights_;
};

}  // namespace cohort::learner
