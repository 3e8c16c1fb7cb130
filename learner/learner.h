#pragma once

#include <map>
#include <optional>

#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "learner/model.h"
#include "learner/optimizer.h"
#include "learner/options.h"
#include "learner/packing.h"

namespace cohort::learner {

/// One rank's part in turning scored groups into updates of the policy.
class Learner {
 public:
  /// Seconds spent in all calls of train() so far.
  struct Timings {
    double forward = 0;
    double backward = 0;
  };

  Learner(const policy::Decoder& decoder, std::vector<Unit> units, const comm::Mesh& mesh,
          const Options& options);

  /// Loads this rank's shard of the teacher, which is frozen.
  void load_teacher(const policy::Decoder& decoder, const policy::ModelFiles& files,
                    const comm::Mesh& mesh);

  /// From now on, looks up what this rank's sampler has kept. The store must outlive the learner.
  void reuse_from(policy::ActivationStore& store) { store_ = &store; }

  /// Packs this rank's share of a minibatch into micro-batches, replacing that of the last step.
  /// Returns the number of tokens that one forward pass over them all computes.
  int64_t add_share(const comm::Share& share);

  /// Computes a minibatch's gradient, and leaves this rank's shard of it for the optimizer. It
  /// changes no weight. All ranks must call it.
  [[nodiscard]] comm::Trained train(const comm::Train& request,
                                    const ProgressCallback& on_progress);

  /// Computes and keeps the old log-probs of a minibatch that will be trained on only after other
  /// updates have changed the weights. All ranks must call it.
  void compute_old_logprobs(int64_t minibatch, const ProgressCallback& on_progress);

  /// Whether the policy's log-probs are finite on a sequence of two or more tokens. All ranks that
  /// share a replica of the model must call it.
  [[nodiscard]] bool is_finite_on(const comm::TokenIds& ids,
                                  const ProgressCallback& on_progress) const;

  [[nodiscard]] const Model& model() const { return policy_; }
  [[nodiscard]] const AdamW& optimizer() const { return optimizer_; }
  [[nodiscard]] Timings seconds() const { return seconds_; }

 private:
  /// This rank's share of one minibatch.
  struct Minibatch {
    std::vector<MicroBatch> micro_batches;
    std::vector<at::Tensor> old_logprobs;        // by pass; passes may outnumber the micro-batches
    double token_weight = 0;                     // the weight of one token in the minibatch's loss
    int64_t loss_tokens = 0;                     // of all ranks
    std::vector<at::Tensor> teacher_logprobs;    // by pass; empty until its first gradient
    std::vector<at::Tensor> reference_logprobs;  // likewise
    std::optional<ShareReuse> reuse;
    int64_t gap_tokens = 0;  // of the loss: those whose old log-probs the learner computes

    [[nodiscard]] size_t passes() const { return old_logprobs.size(); }
  };

  /// Returns a model's input for one pass over a share, unless the micro-batches have run out.
  [[nodiscard]] std::optional<PassInput> input_for(const Model& model, const Minibatch& share,
                                                   size_t pass) const;

  /// Returns a model's log-probs for each pass over a share. All ranks must call it.
  std::vector<at::Tensor> logprobs_of(const Model& model, const Minibatch& share,
                                      const ProgressCallback& on_progress,
                                      std::exception_ptr& failure) const;

  policy::Decoder decoder_;
  Options options_;
  Model policy_;
  std::optional<Model> reference_;  // for the KL term: the policy that the run began with
  std::optional<Model> teacher_;
  AdamW optimizer_;
  std::map<int64_t, Minibatch> minibatches_;  // of the current step, by index
  policy::ActivationStore* store_ = nullptr;
  bool needs_check_ = false;  // this step has yet to choose the completion to compute afresh
  Timings seconds_;
};

}  // namespace cohort::learner
