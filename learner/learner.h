#pragma once

#include <map>
#include <optional>

#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "learner/model.h"
#include "learner/objective.h"
#include "learner/optimizer.h"
#include "learner/options.h"
#include "learner/packing.h"
#include "learner/reference.h"
#include "learner/survey.h"
#include "learner/totals.h"

namespace cohort::learner {

/// One rank's part in turning scored groups into updates of the policy.
class Learner {
 public:
  /// Seconds spent in all calls of train() so far.
  struct Timings {
    double forward = 0;
    double backward = 0;
  };

  /// Waits for the answer of a loss that is written in Python.
  using AskPython = std::function<comm::LossComputed(const comm::ComputeLoss&)>;

  Learner(const policy::Decoder& decoder, std::vector<Unit> units, const comm::Mesh& mesh,
          const Options& options);

  /// Loads this rank's shard of the teacher, which is frozen.
  void load_teacher(const policy::Decoder& decoder, const policy::ModelFiles& files);

  /// Reads this rank's shard of a checkpoint. Returns false if the objective has a reference model,
  /// and the checkpoint does not.
  bool restore(const StateFiles& files);

  /// Makes the present weights the reference's, and forgets Adam's moments.
  void end_warmup();

  /// From now on, looks up what this rank's sampler has kept. The store must outlive the learner.
  void reuse_from(policy::ActivationStore& store) { store_ = &store; }

  /// Packs this rank's share of a minibatch into micro-batches, replacing that of the last step.
  /// Returns the number of tokens that one forward pass over them all computes.
  int64_t add_share(const comm::Share& share);

  /// Takes the next groups of the coming share. That needs one rank, and
  /// Objective::is_sum_over_groups().
  void add_ahead(std::span<const comm::Group> groups);

  /// Adds the gradient of each micro-batch of those that no later group can change, and returns
  /// their number. train() then has only the others left, and gives the same bits.
  size_t train_ahead(const ProgressCallback& on_progress);

  /// Computes a minibatch's gradient, and leaves this rank's shard of it for the optimizer. It
  /// changes no weight. All ranks must call it.
  [[nodiscard]] comm::Trained train(const comm::Train& request, const ProgressCallback& on_progress,
                                    const AskPython& ask_python = {});

  /// Applies that gradient, and moves the reference model when that is due.
  [[nodiscard]] comm::Updated update(const comm::Update& request);

  /// Computes and keeps the old log-probs of a minibatch that will be trained on only after other
  /// updates have changed the weights. All ranks must call it.
  void compute_old_logprobs(int64_t minibatch, const ProgressCallback& on_progress);

  /// Whether the policy's log-probs are finite on a sequence of two or more tokens. All ranks that
  /// share a replica of the model must call it.
  [[nodiscard]] bool is_finite_on(const comm::TokenIds& ids,
                                  const ProgressCallback& on_progress) const;

  [[nodiscard]] const Model& model() const { return policy_; }
  [[nodiscard]] const AdamW& optimizer() const { return optimizer_; }
  [[nodiscard]] std::span<const Buffer> moved_reference() const {
    return reference_ ? reference_->moved() : std::span<const Buffer>();
  }
  [[nodiscard]] Timings seconds() const { return seconds_; }

 private:
  /// This rank's share of one minibatch.
  struct Minibatch {
    std::vector<MicroBatch> micro_batches;
    comm::Share sizes;                     // as it came, but without its groups
    std::vector<at::Tensor> old_logprobs;  // by pass; passes may outnumber the micro-batches
    std::map<Column, std::vector<at::Tensor>> columns;  // by pass: those without a gradient
    std::optional<ShareReuse> reuse;
    int64_t gap_tokens = 0;  // of the loss: those whose old log-probs the learner computes
    size_t first_pass = 0;   // those before it were made ahead

    [[nodiscard]] size_t passes() const { return old_logprobs.size(); }
  };

  /// A gradient that is being summed.
  struct Progress {
    Totals totals;
    std::vector<comm::MetricSum> means;
    size_t passes = 0;  // that it has
  };

  /// The policy replays the sampler's experts, and may reuse its activations.
  [[nodiscard]] PassInput policy_input(const Minibatch& share, const MicroBatch& micro_batch) const;

  /// Computes the scorers' columns, unless the share has them. All ranks must call it.
  void score(Minibatch& share, const ProgressCallback& on_progress,
             std::exception_ptr& failure) const;

  /// What a survey has found, besides Column::kHighEntropy, which goes to the share.
  struct Survey {
    int64_t loss_tokens = 0;  // that the entropy's mask keeps
    std::optional<BalancingLoss> balancing;
  };

  /// Makes one if the objective needs it. All ranks must call it.
  Survey survey(Minibatch& share, const Objective& objective, const ProgressCallback& on_progress,
                std::exception_ptr& failure) const;

  /// Adds a share's passes to `progress_`, with their losses times `scale`. All ranks must call
  /// it.
  Survey accumulate(Minibatch& share, double scale, bool is_first,
                    const ProgressCallback& on_progress, const AskPython& ask_python);

  /// All of a pass's inputs to the loss that do not come from the pass itself.
  [[nodiscard]] LossInputs loss_inputs(const Minibatch& share, size_t pass) const;

  policy::Decoder decoder_;
  Options options_;
  comm::Mesh mesh_;
  Model policy_;
  std::optional<Reference> reference_;
  std::map<Column, Model> scorers_;  // frozen models, whose log-probs the objective reads
  AdamW optimizer_;
  std::map<int64_t, Minibatch> minibatches_;  // of the current step, by index
  std::vector<comm::Group> ahead_;            // given ahead, and not yet trained on
  std::optional<Progress> progress_;
  policy::ActivationStore* store_ = nullptr;
  bool needs_check_ = false;  // this step has yet to choose the completion to compute afresh
  Timings seconds_;
};

}  // namespace cohort::learner
